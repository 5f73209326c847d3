"""Each idea of the priced policy: its figures, and the decision that it changes."""

import itertools
from collections import Counter

import numpy as np
import pytest

from consumers.placement.index import Kind
from consumers.placement.priced import mix
from consumers.placement.priced.demand import pressure, share_of, surcharge, tabulate
from consumers.placement.priced.gaps import FACE_VALUES, value_gaps
from consumers.placement.priced.stranding import tabulate_stranding
from consumers.placement.priced.turnover import Turnover
from consumers.state.pods import Arrival
from pipeline.host import Host
from pipeline.request import Ask, CardFilter, GpuRequest
from tests.support.manifests import container, pod
from tests.support.world import World, card

KINDS = (Kind("", 0), Kind("T4", 1000), Kind("A10", 2000))
WHOLE = GpuRequest((Ask(container="main"),))
NUMBERS = itertools.count()


def finish(work):
    try:
        while True:
            next(work)
    except StopIteration as done:
        return done.value


def asking(cpu=0, memory=0, annotations=None, **limits):
    made = container(**limits)
    made["resources"]["requests"] = {"cpu": str(cpu), "memory": str(memory)}
    spec = {"schedulerName": "gpubus"}
    return pod(f"p{next(NUMBERS)}", made, annotations=annotations, spec=spec)


def teach(world, count, **limits):
    for _ in range(count):
        world.offer(asking(**limits))
    world.idle()


def put(world, node, **limits):
    manifest = asking(**limits)
    world.offer(manifest)
    assert not isinstance(world.bind(manifest["metadata"]["name"], node), str)
    return f"uid-{manifest['metadata']['name']}"


def choice(world, **limits):
    """The best node, with nothing learnt from the question and nothing held afterwards."""
    manifest, names = asking(**limits), list(world.agents)
    known, uid = world.offer(manifest), f"uid-{manifest['metadata']['name']}"
    world.view.arrivals.take(1)
    placer = world.placer
    scores = (
        placer.prioritize(known, names, now=0)
        if known
        else world.scheduler.plain_pods.prioritize(uid, names)
    )
    world.view.pod_gone(uid)
    return max(scores, key=scores.get)


def cores(count):
    return {"cpu": str(count), "memory": "64Gi"}


# The mix.


def test_the_mix_follows_a_drift_in_bounded_memory():
    learnt = mix.Mix()
    for cpu in range(3 * mix.WINDOW):
        learnt.learn(
            [Arrival(WHOLE, Host(cpu), "", ours=True), Arrival(None, Host(), "", ours=False)]
        )
    assert [host.cpu_milli for _, host in learnt.counts] == [*range(2 * mix.WINDOW, 3 * mix.WINDOW)]


def test_a_long_list_of_pods_is_sampled_from_end_to_end():
    learnt = mix.Mix()
    learnt.learn(
        [Arrival(WHOLE, Host(cpu), "a", True) for cpu in (1, 2) for _ in range(mix.WINDOW)]
    )
    assert list(learnt.counts.values()) == [mix.WINDOW // 2] * 2


def test_a_share_is_the_larger_of_memory_and_compute_on_each_size():
    def shares(**fields):
        return [share_of(Ask(container="c", **fields), size) for size in (1000, 4000)]

    assert shares(memory_mib=500, cores=20) == [50, 20]
    assert shares(memory_mib=1, cores=0) == [1, 1]
    assert shares(memory_percent=46, cores=0) == [46, 46]


# Gaps.


def values_for(shares, gaps):
    frequency, census = np.zeros(101), np.zeros(101)
    frequency[list(shares)], census[list(gaps)] = list(shares.values()), list(gaps.values())
    return finish(value_gaps(FACE_VALUES, frequency, census, 0.5))[0]


def test_a_gap_is_worth_the_shares_that_fit_in_it():
    values = values_for({50: 1}, {100: 100})
    assert values[[49, 50, 99, 100]] == pytest.approx([0, 0.5, 0.5, 1], abs=0.03)


def test_a_gap_that_only_scarce_shares_can_fill_is_worth_little():
    scarce, plenty = (values_for({70: 1 - p, 30: p}, {100: 100, 30: 50})[30] for p in (0.05, 0.9))
    assert scarce < 0.15 < 0.25 < plenty


@pytest.mark.parametrize(("usual", "spared"), [(50, "a"), (30, "b")])
def test_the_gap_that_the_usual_pod_needs_is_spared(usual, spared):
    world = World()
    for name, used in {"a": 50, "b": 65}.items():
        world.add_node(name, 1000)
        put(world, name, percent=used)
    teach(world, 200, percent=usual)
    assert choice(world, percent=15) != spared


def test_a_small_cluster_does_not_break_into_empty_cards():
    world = World()
    world.add_node("a", 1000, 1000)
    assert [world.schedule(asking(mem=500)) for _ in range(2)] == [{"main": [("a-0", 500)]}] * 2


# Scarcity.


def test_the_surcharge_falls_on_the_kind_that_choosy_pods_need():
    choosy = GpuRequest(WHOLE.asks, CardFilter(models=("t4",)))
    demand = finish(tabulate(Counter({(WHOLE, Host()): 9, (choosy, Host()): 1}), KINDS))

    def charged(t4s):
        return surcharge(demand, pressure(demand, np.array([0, t4s, 1000 - t4s])))[1:]

    assert charged(500) == pytest.approx([0.2, 0], abs=0.01)
    assert charged(50).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("choosy", "want"),
    [({"gpu": 1, "annotations": {"nvidia.com/use-gputype": "T4"}}, "b"), ({"mem": 2000}, "a")],
    ids=["by model", "by size"],
)
def test_a_pod_that_can_go_anywhere_keeps_off_scarce_cards(choosy, want):
    world = World()
    world.add_node("a", 1000)
    world.add_node("b", card(2000, "A10"))
    teach(world, 50, **choosy)
    assert choice(world, gpu=1) == want


def test_so_it_does_among_the_cards_of_one_node():
    world = World()
    world.add_node("a", 1000, card(2000, "A10"))
    teach(world, 50, gpu=1, annotations={"nvidia.com/use-gputype": "T4"})
    assert world.schedule(asking(gpu=1)) == {"main": [("a-1", 2000)]}


# Stranding.


def test_gpus_beyond_what_the_cpu_can_feed_are_stranded():
    demand = finish(tabulate(Counter({(WHOLE, Host(8000)): 1}), KINDS))
    weights = pressure(demand, np.ones(3))
    table = finish(tabulate_stranding(demand, weights, demand.cpu_milli, 0, 500, cards=16))
    cpu = np.array([-1, 7999, 8000, 100_000, 999_999.0])
    assert table.at(np.ones(5, int), cpu, np.full(5, 16.0)) == pytest.approx(
        [16, 16, 15, 4, 0], abs=0.01
    )


@pytest.mark.parametrize("limits", [{"gpu": 1}, {}], ids=["with a GPU", "without"])
def test_a_hungry_pod_goes_where_cpu_is_to_spare(limits):
    world = World()
    world.add_node("a", 1000, 1000, host=cores(16))
    world.add_node("b", 1000, 1000, host=cores(32))
    assert choice(world, cpu=12, **limits) == "a"
    teach(world, 50, gpu=1, cpu=8)
    assert choice(world, cpu=12, **limits) == "b"


def test_memory_strands_gpus_too():
    world = World()
    for name, size in {"a": "16Gi", "b": "32Gi"}.items():
        world.add_node(name, 1000, 1000, host={"cpu": "8", "memory": size})
    assert choice(world, gpu=1, memory="12Gi") == "a"
    teach(world, 50, gpu=1, memory="8Gi")
    assert choice(world, gpu=1, memory="12Gi") == "b"


# The reserve, and turnover.


def test_the_last_host_for_a_large_pod_is_kept():
    world = World()
    world.add_node("a", *[1000] * 12, host=cores(64))
    world.add_node("b", *[1000] * 16, host=cores(64))
    assert choice(world, gpu=1) == "a"
    teach(world, 10, gpu=12)
    assert choice(world, gpu=1) == "b"


def test_turnover_is_what_is_freed_against_what_is_taken():
    def after(freed_a_step):
        turnover = Turnover()
        return [turnover.measure(100 * step, freed_a_step * step) for step in range(20)][-1]

    assert [after(freed) for freed in (0, 15, 50, 100)] == pytest.approx([0, 0, 0.5, 1])


def test_an_emptier_node_is_left_to_drain_only_once_pods_leave():
    world = World()
    world.add_node("a", *[1000] * 8, host=cores(64))
    world.add_node("b", *[1000] * 8, host=cores(64))
    put(world, "a", gpu=1)
    put(world, "b", gpu=5, cpu=42)
    teach(world, 10, gpu=8, cpu=8)
    teach(world, 200, gpu=1, cpu=7)
    assert choice(world, gpu=1, cpu=12) == "a"
    for _ in range(60):
        uid = put(world, "a", gpu=1, cpu=7)
        world.idle()
        world.view.pod_gone(uid)
        world.idle()
    assert choice(world, gpu=1, cpu=12) == "b"


# Refreshing.


def test_after_a_restart_the_pods_that_exist_are_the_mix():
    world = World()
    world.add_node("a", 1000)
    world.add_node("b", card(2000, "A10"))
    teach(world, 50, gpu=1, annotations={"nvidia.com/use-gputype": "T4"})
    restarted = World()
    for manifest in world.manifests.values():
        restarted.offer(manifest | {"spec": manifest["spec"] | {"nodeName": "elsewhere"}})
    restarted.add_node("a", 1000)
    restarted.add_node("b", card(2000, "A10"))
    assert choice(restarted, gpu=1) == "a"
    restarted.idle()
    assert choice(restarted, gpu=1) == "b"


def test_replies_use_the_old_prices_until_a_refresh_has_ended():
    world = World()
    world.add_node("a", 1000)
    world.add_node("b", card(2000, "A10"))
    for _ in range(50):
        world.offer(asking(gpu=1, annotations={"nvidia.com/use-gputype": "T4"}))
    answers = []
    while world.scheduler.tend() and "b" not in answers:
        answers.append(choice(world, gpu=1))
    assert answers == ["a"] * (len(answers) - 1) + ["b"]
    assert len(answers) > 10


def test_a_kind_of_card_that_comes_during_a_refresh_can_be_used_at_once():
    world = World()
    world.add_node("a", 1000)
    world.offer(asking(mem=10))
    for _ in range(4):
        world.scheduler.tend()
    world.add_node("b", *[card(4000, "H100")] * 16)
    for _ in range(100):
        assert choice(world, mem=3000) == "b"
        world.scheduler.tend()
    assert world.schedule(asking(gpu=16))["main"][-1] == ("b-15", 4000)


def test_endless_shapes_and_absurd_sizes_leave_every_cost_a_number():
    random, world = np.random.default_rng(1), World()
    world.add_node("a", 81920, card(None), card(2**53), host={"cpu": "1e18", "memory": "1"})
    world.add_node("b", *[15360] * 9, host=cores(4))
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        for _ in range(12):
            for _ in range(30):
                size, count, cpu = (int(random.integers(1, top)) for top in (90_000, 4, 10**6))
                world.offer(asking(gpu=count, mem=size, cpu=cpu))
            teach(world, 5, mem=1, cpu="1e20")
            assert "main" in world.schedule(asking(mem=100))


def test_the_order_in_which_nodes_are_offered_changes_nothing():
    world = World()
    names = [f"n{number:03}" for number in range(150)]
    for number, name in enumerate(names):
        world.add_node(name, *[1000] * (1 + number % 3), host=cores(8))
    teach(world, 30, percent=30, cpu=3)
    known = world.offer(asking(percent=30, cpu=3))
    forth, back = (world.placer.prioritize(known, order, now=0) for order in (names, names[::-1]))
    assert forth == back
    assert (sorted(forth.values())[-2:], len(forth)) == ([5, 10], 32)


# A refresh takes many turns of the loop, and the cluster does not wait for it.

MEANWHILE = {
    "a new model joins": lambda world: world.add_node("new", card(3000, "L40"), host=cores(8)),
    "a wider and larger node joins": lambda world: world.add_node("new", *[1000] * 16, host=cores(512)),
    "a node leaves": lambda world: world.view.node_gone("b"),
}  # fmt: skip


@pytest.mark.parametrize("change", MEANWHILE.values(), ids=list(MEANWHILE))
def test_the_cluster_may_change_between_any_two_slices_of_a_refresh(change):
    for slices in itertools.count():
        world = World()
        for name in "ab":
            world.add_node(name, 1000, 1000, host=cores(8))
        for _ in range(3):  # By now most refreshes keep the old tables.
            teach(world, 20, mem=100, cpu=1)
        for _ in range(20):
            world.offer(asking(mem=100, cpu=1))
        unfinished = all(world.scheduler.tend() for _ in range(slices))
        change(world)
        while world.scheduler.tend():
            assert choice(world, mem=100, cpu=1) in world.agents
        if not unfinished:
            break
    assert slices > 3
