"""Alike nodes are worked out once, and nodes that differ in anything are not alike."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from consumers.placement.fit import fit
from consumers.placement.index import Index, cache
from consumers.state.refusals import Refusal
from pipeline.events import Links
from tests.placement.test_index import HOST, NODES, PODS, build, manifest_of
from tests.support.manifests import pod
from tests.support.world import World, card

PLAIN = {"cards": [card(100)], "host": HOST}
DIFFERENCES = {
    "CPU": {"host": HOST | {"cpu": "9"}},
    "memory": {"host": HOST | {"memory": "9Gi"}},
    "model": {"cards": [card(100, "A10")]},
    "size": {"cards": [card(101)]},
    "health": {"cards": [card(100, fault="Xid 79")]},
    "cards": {"cards": [card(100)] * 2},
    "NUMA node": {"cards": [card(100, links=Links(numa=1))]},
    "slots": {"slots": 2},
}


def likeness(world, *names):
    index = Index(world.view.reader())
    index.catch_up()
    return index.likeness.take(index.rows(names)).tolist()


@pytest.mark.parametrize("difference", DIFFERENCES.values(), ids=list(DIFFERENCES))
def test_nodes_are_alike_only_if_nothing_but_uuids_differs(difference):
    world = World()
    for name, facts in (("a", PLAIN), ("twin", PLAIN), ("other", PLAIN | difference)):
        options = dict(facts)
        world.add_node(name, *options.pop("cards"), **options)
    first, twin, other = likeness(world, "a", "twin", "other")
    assert first == twin != other


def test_nodes_that_differ_only_in_mode_are_not_alike():
    """Their one card is out of service and not on offer, so that it looks the same on both."""
    world = World()
    for mode in ("share", "observe"):
        agent = world.add_node(mode, card(100, fault="Xid 79"), mode=mode, host=HOST)
        agent.mode = "share"
        world.tick(agent.pod_resources())
    share, observe = likeness(world, "share", "observe")
    assert share != observe


@settings(max_examples=60)
@given(
    st.lists(NODES, min_size=1, max_size=4),
    st.lists(PODS, min_size=3, max_size=6),
    st.sampled_from(["binpack", "spread"]),
)
def test_filter_gives_the_answers_of_fit_when_alike_nodes_are_grouped(shapes, pods, policy):
    world = build(shapes * 3, policy)
    names = list(world.agents)
    with mock.patch.object(cache, "_WORTH_GROUPING", 2):
        for number, each in enumerate(pods):
            known = world.offer(manifest_of(f"p{number}", *each))
            exact = {n: fit(world.view.node(n), known.request, lambda card, load: 0) for n in names}
            verdict = world.placer.filter(known, names, now=0)
            assert verdict.refused == {n: no for n, no in exact.items() if isinstance(no, Refusal)}
            if verdict.passed:
                assert not isinstance(world.bind(f"p{number}", verdict.passed[-1]), str)


def test_that_threshold_is_what_turns_grouping_on():
    world = World()
    for name in "abc":
        world.add_node(name, 100)
    with (
        mock.patch.object(cache, "_WORTH_GROUPING", 2),
        mock.patch.object(np, "unique", wraps=np.unique) as grouping,
    ):
        assert world.filter(pod(mem=10)).passed == list("abc")
    assert grouping.called
