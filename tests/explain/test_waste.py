"""What `gpubus idle` ranks and suggests."""

import pytest

from consumers.explain.sight import EVERYTHING, Sight
from consumers.explain.waste import Survey
from tests.support.manifests import pod
from tests.support.use import card_usage, report, run_pod, start
from tests.support.world import World, card


@pytest.fixture
def world():
    """An hour of a full card at rest, two busy replicas, and a card with no reading of load."""
    made = World()
    made.add_node("a", card(16000, "T4"), card(16000, "L4"), card(16000, "A30"))
    run_pod(made, "notebook", mem=15200, annotations={"nvidia.com/use-gputype": "T4"})
    run_pod(made, "blind", mem=4000, annotations={"nvidia.com/use-gputype": "A30"})
    for name in ("web1", "web2"):
        manifest = pod(name, mem=8000, annotations={"nvidia.com/use-gputype": "L4"})
        manifest["metadata"] |= {"namespace": "web", "ownerReferences": [{"uid": "set"}]}
        made.schedule(manifest)
        start(made, name)
    made.offer(pod("waits", mem=99000))
    cards = (
        card_usage(0, "a-0", notebook=(15000, None)),
        card_usage(60, "a-1", web1=(1000, 20), web2=(3000, 40)),
        card_usage(None, "a-2", blind=(3900, None)),
    )
    report(made, *cards, times=361)
    return made


def surveyed(world, *options):
    survey = Survey(world.view, *options)
    list(survey.steps(lambda: world.now))
    return survey


def test_a_full_card_at_rest_comes_first_and_replicas_share_a_suggestion(world):
    pods = surveyed(world, EVERYTHING, 9).pods()
    assert [(p.pod, p.idle_gpu_hours, p.idle_seconds, p.mean_load_percent) for p in pods] == [
        ("notebook", 0.95, 3600, 0),
        ("web1", 0, 0, 20),
        ("web2", 0, 0, 40),
        ("blind", None, None, None),
    ]
    assert [(p.suggested_mib, p.suggestion_pods, p.suggestion_seconds) for p in pods] == [
        (None, 0, 0),
        *[(3840, 2, 3600)] * 2,
        (None, 0, 0),
    ]
    assert surveyed(world, EVERYTHING, 2).pods() == pods[:2]
    assert surveyed(world, Sight(frozenset(["web"])), 9).pods() == pods[1:3]


def test_namespaces(world):
    assert [
        (n.namespace, n.pods, n.idle_pods, n.unknown_pods, n.gpus, n.idle_gpus, n.unused_mib)
        for n in surveyed(world).namespaces()
    ] == [("default", 2, 1, 1, 1.2, 0.95, 300), ("web", 2, 0, 0, 1, 0, 12000)]
