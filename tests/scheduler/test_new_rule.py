"""docs/architecture.md's recipe for a new rule, run as it is written there."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from aiohttp.test_utils import make_mocked_request

from consumers.api import plan, why
from consumers.api.queue import QueueReads
from consumers.placement import rules
from consumers.placement.policy import Binpack
from consumers.state.refusals import Refusal
from pipeline.events import encode
from pipeline.routing import RoutingSettings
from tests.support.manifests import waiter
from tests.support.preempting import Rig
from tests.support.world import kube_node

MANUAL = Path(__file__).parents[2] / "docs" / "architecture.md"
NODES = {"mine": {"owner": "default"}, "theirs": {"owner": "speech"}}


@pytest.fixture
def rig(monkeypatch):
    """Each node has one card, and a pod of priority 0 has that of `mine`."""
    monkeypatch.setattr(rules, "RULES", list(rules.RULES))
    (recipe,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S)
    exec(recipe, dict(vars(rules)))
    rig = Rig()
    for name, labels in NODES.items():
        rig.node(name, [500], *[waiter("low", gpu=1)] * (name == "mine"), labels=labels)
    return rig


def test_filter_and_bind_obey_it(rig):
    assert rig.world.filter(waiter("p", gpu=1)).refused["theirs"] == Refusal.SELECTOR
    assert rig.world.bind("p", "theirs") == Refusal.SELECTOR


async def test_the_queue_held_room_and_victims_obey_it(rig):
    rig.filter(waiter("p", gpu=1, priority=1))
    rig.world.idle()
    (earmark,) = rig.world.scheduler.ranking.binding(rig.world.now)
    assert (rig.world.due(), earmark.charges[0].node) == ([], "mine")
    await rig.run(1)
    rig.world.end(*rig.evicted)
    assert (rig.evicted, rig.world.due()) == (["low"], ["p"])
    assert rig.world.view.ledger.get("uid-p").node == "mine"


def test_a_gangs_plan_obeys_it(rig):
    rig.world.end("low")
    for number in range(2):
        rig.filter(waiter(f"g{number}", gpu=1, gang="g", size=2))
    assert (rig.world.due(), rig.world.scheduler.plans.plans) == ([], {})


async def test_plan_and_why_obey_it(rig):
    view, scheduler, manifest = rig.world.view, rig.world.scheduler, waiter("p", gpu=1)
    manifest["metadata"]["uid"] = "uid-p"
    rig.filter(manifest)
    nodes = [encode(kube_node(name, labels=labels)) for name, labels in NODES.items()]

    async def listed(client, path, *_):
        return nodes if path.endswith("nodes") else []

    client = SimpleNamespace(call=mock.AsyncMock(return_value=encode(manifest)))
    with mock.patch.object(plan, "list_all", listed):
        planning = plan.Planning(view, client, Binpack, scheduler, RoutingSettings())
        (planned,) = (await planning._plan(plan.Question(pods=[encode(manifest)]))).pods
        asking = why.Why(view, client, QueueReads(view, scheduler), RoutingSettings())
        answer = await asking.answer(make_mocked_request("GET", "/?pod=default/p"))
    assert (planned.node, planned.reasons[Refusal.SELECTOR]) == (None, 1)
    assert {each.name: each.reason for each in answer.nodes}["theirs"] == Refusal.SELECTOR
    assert {each.node for each in answer.remedies} == {"mine"}
