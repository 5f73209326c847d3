"""What a release stored must open whole in every later one. Never edit a fixture: add one."""

import json
from pathlib import Path

import pytest

from pipeline import events
from pipeline.accounts import AccountRecord
from pipeline.assignment import Assignment
from pipeline.evictions import Evicting, KeptAge
from pipeline.gangs import read_eviction, read_plan
from tests.support.manifests import decoded, pod

FIXTURES = Path(__file__).parent.parent / "fixtures"
KINDS = {
    "gpus": events.GpuSnapshot,
    "gpus-closed": events.GpuSnapshot,
    "gpus-limits": events.GpuSnapshot,
    "gpus-links": events.GpuSnapshot,
    "pod-resources": events.PodResourcesSnapshot,
    "pod-resources-refused": events.PodResourcesSnapshot,
    "heartbeat": events.Heartbeat,
    "usage": events.UsageSnapshot,
    "decision": events.Decision,
    "decision-evicted": events.Decision,
    "decision-stopped": events.Decision,
    "accounts": AccountRecord,
    "accounts-owners": AccountRecord,
    "accounts-waited": AccountRecord,
    "evicting": Evicting,
    "kept-age": KeptAge,
    "assignment": Assignment,
    "assignment-observe": Assignment,
    "assignment-observe-sized": Assignment,
}


def holds(whole, part):
    """Whether everything in `part` is in `whole`, which may have gained fields."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("name", KINDS)
def test_version_1_opens_whole(name):
    stored = (FIXTURES / "v1" / f"{name}.json").read_bytes()
    reread = json.loads(events.encode(events.decode(stored, KINDS[name])))
    assert holds(reread, json.loads(stored))


@pytest.mark.parametrize("name", KINDS)
def test_a_later_release_may_add_fields(name):
    stored = json.loads((FIXTURES / "v1" / f"{name}.json").read_bytes())
    later = json.dumps(stored | {"added": [1]})
    assert events.decode(later, KINDS[name]) == events.decode(json.dumps(stored), KINDS[name])


def test_a_gangs_plan_opens_whole():
    stored = (FIXTURES / "v1" / "gang-plan.json").read_text()
    assert read_plan(decoded(pod(annotations={"gpubus.io/gang-plan": stored}))) == json.loads(
        stored
    )


def test_a_gangs_eviction_opens_whole_whether_it_names_all_victims_or_its_own_pod():
    for stored in (FIXTURES / "v1" / "gang-evictions.jsonl").read_text().splitlines():
        found = read_eviction(decoded(pod(annotations={"gpubus.io/gang-eviction": stored})))
        assert json.loads(events.encode(found)) == json.loads(stored)
