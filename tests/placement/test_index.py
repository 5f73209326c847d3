"""The arrays give the answers of `fit`, and follow the view."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from consumers.placement.drawbacks import beyond_arrays
from consumers.placement.fit import containers, fit
from consumers.placement.fit.card import gap
from consumers.placement.index import Index, cache
from consumers.placement.index.cache import RowCache
from consumers.placement.leftover import leftover
from consumers.placement.policy import Binpack
from consumers.state.refusals import Refusal
from pipeline.assignment import Assignment, Load
from pipeline.cordon import CORDON_PREFIX
from pipeline.events import CardUsage, ForeignProcess, Links, UsageSnapshot
from pipeline.topics import Topic
from tests.support.manifests import container, pod
from tests.support.world import EPOCH_MS, World, card, kube_node

HOST = {"cpu": "8", "memory": "8Gi"}
CARDS = st.sampled_from(
    [card(100)] * 4
    + [card(150), card(150, "A10"), card(None), card(100, mig=True), card(100, fault="Xid 79")]
)
LINKS = st.builds(
    Links,
    numa=st.sampled_from([None, 0, 0, 1]),
    nvlinks=st.sampled_from([(), (2, 2, 2, 2), (0, 1, 0, 1)]),
)
NODES = st.fixed_dictionaries(
    {
        "cards": st.lists(CARDS, max_size=4),
        "links": st.lists(LINKS, max_size=4),
        "mode": st.sampled_from(["share", "share", "observe"]),
        "slots": st.sampled_from([2, 48]),
        "twist": st.sampled_from([None, None, None, "not ready", "cordon", "foreign", "given"]),
    }
)
LIMITS = st.builds(
    lambda count, size, cores: {"gpu": count} | size | cores,
    st.sampled_from([1, 1, 1, 2, 3]),
    st.sampled_from([{}, {}, {"mem": 10}, {"mem": 45}, {"mem": 60}, {"mem": 120}, {"percent": 35}]),
    st.sampled_from([{}, {}, {}, {"cores": 30}, {"cores": 60}, {"cores": 100}]),
)
FILTERS = st.sampled_from(
    [{}] * 5
    + [
        {"nvidia.com/use-gputype": "T4"},
        {"nvidia.com/numa-bind": "true"},
        {"nvidia.com/numa-bind": "true", "hami.io/gpu-scheduler-policy": "topology-aware"},
        {"nvidia.com/use-gpuuuid": "n0-0,n1-1"},
        {"nvidia.com/nouse-gpuuuid": "n0-1,n1-0"},
    ]
)
ROLES = st.sampled_from(["app", "app", "init", "sidecar"])
PODS = st.tuples(LIMITS, st.lists(st.tuples(ROLES, LIMITS), max_size=2), FILTERS)


def build(nodes, policy):
    world = World(policy=policy)
    for number, node in enumerate(nodes):
        name = f"n{number}"
        links = [*node["links"], *[None] * 4]
        cards = [each | {"links": own} for each, own in zip(node["cards"], links, strict=False)]
        agent = world.add_node(name, *cards, mode=node["mode"], slots=node["slots"])
        manifest = kube_node(name, ready=node["twist"] != "not ready", host=HOST)
        if node["twist"] == "cordon":
            manifest.metadata.annotations = {f"{CORDON_PREFIX}{name}-0": ""}
        world.view.node_seen(manifest)
        if node["twist"] == "foreign":
            foreign = (ForeignProcess(pid=1, memory_mib=70),)
            usage = CardUsage(uuid=f"{name}-0", memory_used_mib=70, pods=(), foreign=foreign)
            world.tick(agent.record(Topic.USAGE, UsageSnapshot, EPOCH_MS, cards=(usage,)))
        if node["twist"] == "given":
            agent.given = {"theirs": (f"{name}-0",)}
            world.tick(agent.pod_resources())
    return world


def manifest_of(name, main, others, annotations):
    apps, init = [container(**main)], []
    for number, (role, limits) in enumerate(others):
        made = container(f"c{number}", sidecar=role == "sidecar", **limits)
        (apps if role == "app" else init).append(made)
    return pod(name, *apps, init=init, annotations=annotations)


@settings(max_examples=200)
@given(
    st.lists(NODES, min_size=1, max_size=4),
    st.lists(PODS, min_size=3, max_size=8),
    st.sampled_from(["binpack", "spread"]),
)
def test_filter_gives_the_answers_of_fit(nodes, pods, policy):
    world = build(nodes, policy)
    names = [*world.agents, "stranger"]
    for number, each in enumerate(pods):
        known = world.offer(manifest_of(f"p{number}", *each))
        exact = {n: fit(world.view.node(n), known.request, lambda card, load: 0) for n in names}
        verdict = world.placer.filter(known, names, now=0)
        assert verdict.refused == {n: no for n, no in exact.items() if isinstance(no, Refusal)}
        assert verdict.passed == [name for name in names if name not in verdict.refused]
        if verdict.passed:
            scores = world.placer.prioritize(known, names, now=0)
            assert sorted(scores) == verdict.passed
            assert isinstance(world.bind(f"p{number}", max(scores, key=scores.get)), Assignment)


@settings(max_examples=100)
@given(st.lists(CARDS, min_size=2, max_size=5), st.lists(LIMITS, min_size=2, max_size=6))
def test_a_node_is_priced_with_the_cards_that_bind_then_takes(cards, pods):
    world, twin = World(policy="binpack"), World()
    index = Index(twin.view.reader())
    for each in (world, twin):
        each.add_node("a", *cards)
    for number, limits in enumerate(pods):
        manifest = pod(f"p{number}", **limits)
        index.catch_up()
        nodes = index.take(index.rows(["a"]))
        request = twin.offer(manifest).request
        gaps, sure = leftover(nodes, index.kinds, request, Binpack())
        assert sure[0] == isinstance(world.schedule(manifest), dict)
        # Several whole cards of a mixed node are priced by `fit` itself.
        if sure[0] and not beyond_arrays(nodes, np.array([False]), request)[0]:
            assert gaps[:, 0].tolist() == [gap(c, Load()) for c in world.view.node("a").cards]
        if sure[0]:
            twin.offer(world.manifests[f"p{number}"])


def test_containers_that_fit_only_out_of_turn_are_found_on_every_such_node():
    world = World(policy="spread")
    for name in "ab":
        world.add_node(name, 100, 100)
    world.add_node("c", 100, 99)
    sizes = (50, 50, 34, 33, 33)
    manifest = pod("p", *(container(f"c{n}", mem=size) for n, size in enumerate(sizes)))
    assert world.filter(manifest) == (["a", "b"], {"c": Refusal.TOGETHER})
    assert len(world.schedule(manifest)) == len(sizes)


def test_a_node_on_which_bind_gives_up_is_not_offered_again(monkeypatch):
    monkeypatch.setattr(containers, "MAX_STEPS", 1)
    world = World()
    world.add_node("a", 100)
    manifest = pod("p", container("x", mem=1), container("y", mem=1))
    assert world.filter(manifest).passed == ["a"]
    assert world.filter(manifest).refused == {"a": Refusal.TOO_COMPLEX}


def test_a_node_that_leaves_gives_its_row_to_the_next():
    world = World()
    index = Index(world.view.reader())
    for number in range(20):
        world.add_node(f"n{number}", *[100] * (1 + number % 3), host=HOST)
        index.catch_up()
        assert index.card_count == 1 + number % 3
        world.view.node_gone(f"n{number}")
        index.catch_up()
        assert index.rows([f"n{number}"]).tolist() == [0]
    assert (len(index.names), index.card_count) == (2, 0)


def test_a_node_with_many_cards_widens_only_its_own_reads():
    world = World()
    index = Index(world.view.reader())
    world.add_node("small", 100, 100)
    index.catch_up()
    world.add_node("large", *[100] * 64)
    index.catch_up()
    assert index.take(index.rows(["small"])).cards.gap.tolist() == [[100], [100]]
    assert index.take(index.rows(["small", "large"])).cards.gap.sum(axis=0).tolist() == [200, 6400]


def test_catching_up_can_be_cut_into_slices():
    world = World()
    index = Index(world.view.reader())
    for name in "abcde":
        world.add_node(name, 100)
    assert [(index.catch_up(2), index.card_count) for _ in range(3)] == [(1, 2), (1, 4), (0, 5)]


@pytest.fixture
def asked():
    """Asks a memo about nodes a, b and c, and returns those that it had to work out."""
    world = World()
    index = Index(world.view.reader())
    kept = RowCache(index, np.int8)
    for name in "abc":
        world.add_node(name, 100)

    def ask(question):
        index.catch_up()
        worked = []
        kept.answers(question, index.rows(list("abc")), lambda rows: worked.extend(rows) or rows)
        return [index.names[row] for row in worked]

    return world, ask


def test_only_nodes_that_changed_are_worked_out_again(asked):
    world, ask = asked
    assert (ask("q"), ask("q")) == (["a", "b", "c"], [])
    world.offer(pod(mem=10))
    world.placer.begin_bind(world.view.pods["uid-p"], "b", now=0)
    assert ask("q") == ["b"]


def test_the_oldest_question_is_forgotten(asked):
    _, ask = asked
    for question in range(cache.QUESTIONS_KEPT + 1):
        ask(question)
    assert (ask(1), ask(0)) == ([], ["a", "b", "c"])


def test_a_repeated_refusal_is_reused_only_while_it_holds():
    world = World()
    world.add_node("a", 100)
    world.add_node("b", 50)
    world.schedule(pod("x", mem=60))
    first = world.filter(pod("y", mem=60))
    assert world.filter(pod("z", mem=60), ["b", "a"]) is first
    assert world.view.pods["uid-z"].refusals == {Refusal.MEMORY: 1, Refusal.TOO_SMALL: 1}
    assert world.filter(pod("z", mem=60), ["b"]).refused == {"b": Refusal.TOO_SMALL}
    world.view.pod_gone("uid-x")
    assert world.filter(pod("y", mem=60)).passed == ["a"]
    world.view.node_gone("b")
    world.add_node("c", 50)
    assert world.filter(pod("z", mem=60), ["c"]).refused == {"c": Refusal.TOO_SMALL}
    for stranger in ("b", "d"):
        assert list(world.filter(pod("z", mem=60), [stranger]).refused) == [stranger]


def test_alike_nodes_are_worked_out_together_unless_uuids_matter():
    world = World()
    names = [f"n{number}" for number in range(150)]
    for number, name in enumerate(names):
        world.add_node(name, 100 + number % 2)
    assert world.filter(pod("x", mem=101)).passed == names[1::2]
    one_card = {"nvidia.com/use-gpuuuid": "n77-0"}
    assert world.filter(pod("y", mem=1, annotations=one_card)).passed == ["n77"]
