"""Which cards a pod gets, and on which node, where cards are linked."""

from itertools import combinations, product
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from consumers.placement.card_fits import CardFits
from consumers.placement.drawbacks import drawbacks
from consumers.placement.fit import fit
from consumers.placement.fit.card import FITS, RANK, gap
from consumers.placement.index import Index, cache
from consumers.placement.policy import Binpack
from consumers.placement.wiring import best_set, score, wiring_of
from consumers.state.refusals import Refusal
from gpubus.inputs.mig_tables import mig_table
from pipeline.assignment import Assignment, Load
from pipeline.events import Links
from pipeline.manifests import read_request, unread_annotations
from pipeline.request import RequestError
from tests.support.manifests import container, decoded, pod
from tests.support.matrices import HALVES, MACHINES, far_apart
from tests.support.world import World, card

DGX_1 = MACHINES["DGX-1"]
BIND = {"nvidia.com/numa-bind": "true"}
AWARE = {"hami.io/gpu-scheduler-policy": "topology-aware"}


def add(world, name, machine, busy=(), models=None, **limits):
    models = models or ["Tesla T4"] * len(machine)
    world.add_node(name, *(card(100, m, links=e) for m, e in zip(models, machine, strict=True)))
    for index in busy:
        uuid = f"{name}-{index}"
        world.offer(pod(uuid, annotations={"nvidia.com/use-gpuuuid": uuid}, **limits or {"gpu": 1}))
        assert isinstance(world.bind(uuid, name), Assignment)


def got(world, manifest, container="main"):
    result = world.schedule(manifest)
    return result if isinstance(result, set) else [uuid for uuid, _ in result[container]]


def on(node, *indexes):
    return [f"{node}-{index}" for index in indexes]


# The machine, its busy cards, how many are wanted, and which are got.
WHOLE = {
    "the first pair": ("DGX-1", [], 2, [2, 3]),
    "four": ("DGX-1", [], 4, [0, 1, 2, 3]),
    "four of 1-7": ("DGX-1", [0], 4, [4, 5, 6, 7]),
    "a pair of 0, 5, 6": ("DGX-1", [1, 2, 3, 4, 7], 2, [5, 6]),
    "one that breaks no good set": ("DGX-1", [4, 5, 6], 1, [7]),
    "bridged cards need not be neighbours": ("4 RTX 8000 with bridges", [], 2, [0, 3]),
    "one whose partner is taken": ("4 RTX 8000 with bridges", [0], 1, [3]),
    "one switch is nearer than several": ("4 on PCIe", [], 2, [2, 3]),
    "only NUMA tells them apart": ("8 RTX 4090", [0, 1], 3, [4, 5, 6]),
    "switched links": ("HGX H100", [0], 4, [4, 5, 6, 7]),
    "all alike": ("4 H100", [1], 2, [0, 2]),
    "8 of 16": ("16 behind switches", [3], 8, range(8, 16)),
}


@pytest.mark.parametrize("policy", ["priced", "spread"])
@pytest.mark.parametrize(("machine", "busy", "count", "want"), WHOLE.values(), ids=list(WHOLE))
def test_whole_cards(machine, busy, count, want, policy):
    add(world := World(policy=policy), "a", MACHINES[machine], busy)
    assert got(world, pod(gpu=count)) == on("a", *want)


def wiring(machine):
    add(world := World(), "a", machine)
    return wiring_of(world.view.node("a").cards)


def test_scores_are_the_usual_ones_and_five_for_a_numa_node():
    assert [score(wiring(DGX_1), cards) for cards in ((2, 3), range(4))] == [250 + 5, 1120 + 30]


def test_of_two_counts_the_lower_holds():
    machine = [Links(nvlinks=(0, 4, 2)), Links(nvlinks=(1, 0, 0)), Links()]
    assert wiring(machine).scores[0] == (0, 100, 0)


def test_a_node_too_large_to_try_every_set_still_gets_a_good_one():
    large = wiring(far_apart([index % 2 for index in range(64)]))
    assert best_set(large, tuple(range(1, 64)), 32) == tuple(range(1, 64, 2))


def test_the_order_of_the_cards_can_come_before_links():
    add(world := World(), "a", DGX_1)
    found = fit(world.view.node("a"), read_request(decoded(pod(gpu=2))), gap, by_links=False)
    assert [share.index for share in found.shares()] == [0, 1]


SHARES = {
    "links break ties": ([], {}, [2, 3]),
    "the policy comes first": ([0, 7], {}, [0, 7]),
    "and links complete its choice": ([5], {}, [5, 6]),
    "unless the pod asks": ([0, 7], AWARE, [6, 7]),
}


@pytest.mark.parametrize(("used", "annotations", "want"), SHARES.values(), ids=list(SHARES))
def test_shares(used, annotations, want):
    add(world := World(policy="binpack"), "a", DGX_1, used, mem=50)
    assert got(world, pod(gpu=2, mem=10, annotations=annotations)) == on("a", *want)


def test_each_container_gets_a_good_set_and_an_init_container_takes_no_other_card():
    add(world := World(), "a", MACHINES["4 RTX 8000 with bridges"] + [None])
    manifest = pod("p", container("x", gpu=2), container("y", gpu=2), init=[container("i", gpu=2)])
    found = {name: [uuid for uuid, _ in own] for name, own in world.schedule(manifest).items()}
    assert found == {"x": on("a", 0, 3), "y": on("a", 1, 2), "i": on("a", 0, 3)}


@pytest.mark.parametrize("policy", ["priced", "binpack"])
def test_a_node_with_a_linked_pair_beats_a_fuller_one(policy):
    world = World(policy=policy)
    add(world, "a", DGX_1, [1, 2, 3, 4, 6, 7])
    add(world, "b", DGX_1, [0, 1, 2, 3])
    assert got(world, pod(gpu=2)) == on("b", 6, 7)


def test_faster_links_do_not_draw_a_pod_from_a_node_that_gives_its_best():
    world = World(policy="binpack")
    add(world, "hgx", MACHINES["HGX H100"])
    add(world, "pcie", MACHINES["4 on PCIe"])
    assert got(world, pod(gpu=2)) == on("pcie", 2, 3)


def test_a_slightly_better_set_is_no_reason_to_begin_another_node():
    world = World(policy="binpack")
    add(world, "a", MACHINES["HGX H100"])
    add(world, "b", MACHINES["HGX H100"], [1, 2, 3, 5, 6, 7])
    assert got(world, pod(gpu=2)) == on("b", 0, 4)


BOUND = {
    "NUMA comes before NVLink": (DGX_1, [1, 2, 3, 6, 7], 2, on("a", 4, 5)),
    "split between two": (DGX_1, [0, 1, 4, 5], 3, {Refusal.NUMA}),
    "never on this machine": (MACHINES["4 H100"], [], 2, {Refusal.NUMA}),
    "unknown": ([None, None], [], 2, {Refusal.NUMA}),
    "one card is always on one": ([None], [], 1, on("a", 0)),
    "a plainer reason comes first": (DGX_1, range(7), 2, {Refusal.NO_WHOLE_CARD}),
}


@pytest.mark.parametrize(("machine", "busy", "count", "want"), BOUND.values(), ids=list(BOUND))
def test_numa_bind(machine, busy, count, want):
    add(world := World(), "a", machine, busy)
    assert got(world, pod(gpu=count, annotations=BIND)) == want


@pytest.mark.parametrize(("numa", "want"), [([0, 0, 0], 2), ([0, 0, 1], {Refusal.KUBELET_PICKS})])
def test_numa_bind_where_the_kubelet_picks(numa, want):
    world = World()
    world.add_node("a", *(card(100, links=each) for each in far_apart(numa)), mode="observe")
    assert world.schedule(pod(gpu=2, annotations=BIND)) == want


def test_numa_bind_holds_for_mig_instances():
    world, facts = World(), {"mig": True, "mig_profiles": mig_table("H100")}
    world.add_node("a", *(card(81559, "H100", links=e, **facts) for e in far_apart([0, 1, 1])))
    limits = {"nvidia.com/mig-7g.80gb": 2}
    assert got(world, pod("x", annotations=BIND, **{"nvidia.com/mig-7g.80gb": 3})) == {Refusal.NUMA}
    assert got(world, pod("y", annotations=BIND, **limits)) == on("a", 1, 2)


def test_the_annotations_are_read_or_refused():
    assert unread_annotations(decoded(pod(gpu=2, annotations=BIND | AWARE))) == []
    with pytest.raises(RequestError, match='numa-bind is neither "true" nor "false"'):
        read_request(decoded(pod(gpu=2, annotations={"nvidia.com/numa-bind": "yes please"})))


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([0, 0, 1, 1, None]), min_size=3, max_size=6),
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([40, 60, 100])), min_size=2, max_size=3),
)
def test_bound_containers_are_placed_whenever_any_arrangement_exists(numa, asks):
    def holds(sets):
        used = [sum(mem for (_, mem), s in zip(asks, sets, strict=True) if c in s) for c in cards]
        nodes = [{numa[c] for c in own} for own in sets if len(own) > 1]
        return max(used) <= 100 and all(len(each) == 1 and None not in each for each in nodes)

    cards = range(len(numa))
    add(world := World(), "a", far_apart(numa))
    made = [container(f"c{n}", gpu=count, mem=mem) for n, (count, mem) in enumerate(asks)]
    found = fit(world.view.node("a"), world.offer(pod("p", *made, annotations=BIND)).request, gap)
    if isinstance(found, Assignment):
        assert holds([[share.index for share in own] for own in found.containers.values()])
    else:
        assert not any(map(holds, product(*(combinations(cards, count) for count, _ in asks))))


BOARDS = st.sampled_from([DGX_1, DGX_1, far_apart(HALVES), far_apart([0, 1] * 4), [None] * 8])
NODES = st.tuples(
    BOARDS,
    st.sampled_from([(), (0, 1, 2), (1, 2, 5), (1, 2, 3, 4, 6, 7)]),
    st.sampled_from([None, None, ["Tesla T4", "A10"] * 4]),
)
ASKS = st.sampled_from([{"gpu": 1}, {"gpu": 2}, {"gpu": 3}, {"gpu": 2, "mem": 30}, {"mem": 30}])


@settings(max_examples=80)
@given(
    st.lists(NODES, min_size=2, max_size=4),
    st.sampled_from([{"gpu": 1}, {"mem": 50}]),
    st.lists(ASKS, min_size=1, max_size=2),
    st.sampled_from([{}, {}, BIND, AWARE]),
)
def test_alike_nodes_get_the_verdict_and_the_cost_of_their_own_fit(nodes, load, asks, annotations):
    world = World()
    for number, node in enumerate(nodes):
        add(world, f"n{number}", *node, **load)
    made = [container(f"c{number}", **limits) for number, limits in enumerate(asks)]
    known = world.offer(pod("p", *made, annotations=annotations))
    request, spans = known.request, {ask.container: ask.span for ask in known.request.asks}
    index, policy = Index(Everything(world)), Binpack()
    index.catch_up()
    policy.node_cost = lambda move: (move.gaps**2).sum(axis=0) / 1e6
    evaluator, rows = CardFits(Everything(world), index, policy), index.rows(list(world.agents))
    with mock.patch.object(cache, "_WORTH_GROUPING", 1):
        verdicts = evaluator.verdicts(request, rows)
        costs = iter(evaluator.costs(request, known.host, rows[verdicts == FITS]))
    for name, verdict in zip(world.agents, verdicts, strict=True):
        exact = evaluator.fit(node := world.view.node(name), request)
        assert verdict == (RANK[exact] if isinstance(exact, Refusal) else FITS)
        if isinstance(exact, Assignment):
            loads = exact.peak_loads(spans)
            gaps = sum(gap(each, loads.get(each.card.uuid, Load())) ** 2 for each in node.cards)
            assert next(costs) == pytest.approx(
                gaps / 1e6 + drawbacks(node, request, exact), abs=1e-9
            )


class Everything:
    """Gives an index every node, whoever else has taken the view's changes."""

    def __init__(self, world):
        self.node, self.take_changed = world.view.node, lambda: set(world.agents)


def test_links_that_arrive_later_reach_the_caches():
    add(world := World(), "a", [None] * 8)
    manifest, agent = pod(gpu=2, annotations=BIND), world.agents["a"]
    assert got(world, manifest) == {Refusal.NUMA}
    agent.cards = [card(100, links=each) for each in DGX_1]
    world.tick(*agent.everything())
    assert world.due() == ["p"]
    assert got(world, manifest) == on("a", 2, 3)
