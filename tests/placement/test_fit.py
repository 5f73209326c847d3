"""Which card, which node, and which reason."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from consumers.placement.fit import containers
from consumers.state.refusals import Refusal
from tests.support.manifests import container, pod
from tests.support.world import World, card

T4_ONLY = {"annotations": {"nvidia.com/use-gputype": "T4"}}
# Cards, pods that are there already, the newcomer, and its refusal.
REASONS = {
    "no cards": ([], [], {"gpu": 1}, Refusal.NO_GPUS),
    "too few cards": ([100], [], {"gpu": 2, "mem": 1}, Refusal.TOO_FEW),
    "another model": ([card(100, "A10")], [], {"gpu": 1, **T4_ONLY}, Refusal.MODEL),
    "an excluded card": ([100], [], {"gpu": 1, "annotations": {"nvidia.com/nouse-gpuuuid": "a-0"}}, Refusal.UUID),
    "a small card": ([100], [], {"mem": 101}, Refusal.TOO_SMALL),
    "a failed card": ([card(100, fault="Xid 79")], [], {"mem": 1}, Refusal.UNHEALTHY),
    "a card of no known size": ([card(None)], [], {"percent": 50}, Refusal.SIZE_UNKNOWN),
    "a whole MIG card": ([card(100, mig=True)], [], {"gpu": 1}, Refusal.MIG),
    "a whole card is not shared": ([100], [{"mem": 1}], {"gpu": 1}, Refusal.NO_WHOLE_CARD),
    "all the compute is exclusive": ([100], [{"mem": 1}], {"mem": 1, "cores": 100}, Refusal.NO_WHOLE_CARD),
    "and stays so": ([100], [{"mem": 1, "cores": 100}], {"mem": 1}, Refusal.EXCLUSIVE),
    "compute adds up": ([100], [{"mem": 1, "cores": 60}], {"mem": 1, "cores": 41}, Refusal.COMPUTE),
    "slots run out": ([100], [{"mem": 1}] * 48, {"mem": 1}, Refusal.SLOTS),
    "the nearest miss is named": ([card(100, "A10"), 100], [{"mem": 99, **T4_ONLY}], {"mem": 2, **T4_ONLY}, Refusal.MEMORY),
    "unless waiting cannot help": ([card(100, "A10"), 100], [{"mem": 99, **T4_ONLY}], {"gpu": 2, **T4_ONLY}, Refusal.MODEL),
}  # fmt: skip


@pytest.mark.parametrize(
    ("cards", "earlier", "limits", "want"), REASONS.values(), ids=list(REASONS)
)
def test_reasons(cards, earlier, limits, want):
    world = World()
    world.add_node("a", *cards)
    for number, each in enumerate(earlier):
        assert "main" in world.schedule(pod(f"e{number}", **each))
    assert world.schedule(pod(**limits)) == {want}


def test_no_phrase_has_a_figure_or_a_format_sign():
    assert [phrase for phrase in Refusal if set(phrase) & set("%0123456789")] == []


def test_a_card_of_no_known_size_can_be_had_whole_once():
    world = World()
    world.add_node("a", card(None))
    assert world.schedule(pod("x", gpu=1)) == {"main": [("a-0", 0)]}
    assert world.schedule(pod("y", gpu=1)) == {Refusal.NO_WHOLE_CARD}


def test_a_percentage_is_of_each_chosen_card():
    world = World()
    world.add_node("a", 1001, 2000)
    assert world.schedule(pod(gpu=2, percent=50)) == {"main": [("a-0", 500), ("a-1", 1000)]}


def test_binpack_fills_the_tightest_card_and_spares_empty_nodes():
    world = World(policy="binpack")
    world.add_node("a", 100, 100, 100)
    world.add_node("b", 100, 100)
    sizes = {"w": 50, "x": 70, "y": 30, "z": 50}
    placed = [world.schedule(pod(name, mem=size))["main"][0][0] for name, size in sizes.items()]
    assert placed == ["b-0", "b-1", "b-1", "b-0"]


def test_prioritize_holds_the_best_and_bind_moves_the_hold():
    world = World(policy="binpack")
    for name, size in {"a": 300, "b": 100, "c": 200, "d": 400}.items():
        world.add_node(name, size)
    scores = world.placer.prioritize(world.offer(pod(mem=100)), list("abcd"), now=0)
    assert scores == {"b": 10, "c": 5, "a": 2, "d": 0}
    assert world.filter(pod("other", mem=100), ["b"]).refused == {"b": Refusal.MEMORY}
    world.bind("p", "d")
    assert [world.charged(name) for name in "abcd"] == [[0], [0], [0], [100]]
    assert world.due() == ["other"]


def test_a_pods_own_hold_is_not_in_its_way():
    world = World()
    world.add_node("a", 100)
    assert [world.filter(pod(mem=100)).passed for _ in range(2)] == [["a"], ["a"]]
    assert world.charged("a") == [100]


def test_a_repeated_refusal_is_published_once():
    world = World()
    world.add_node("a", 100)
    for _ in range(3):
        world.filter(pod(mem=101))
    reasons = [d.reason for d in world.view.decisions.take(9) if d.kind == "refused"]
    assert reasons == ["1 GPU memory is smaller than the request"]


def test_an_endless_search_is_cut_short_and_says_so(monkeypatch):
    monkeypatch.setattr(containers, "MAX_STEPS", 200)
    world = World()
    world.add_node("a", *range(100, 108))
    manifest = pod("p", *(container(f"c{n}", mem=60 + n) for n in range(9)))
    assert world.schedule(manifest) == {Refusal.TOO_COMPLEX}


ASKS = st.lists(
    st.tuples(
        st.sampled_from(["init", "sidecar", "app"]),
        st.integers(1, 2),
        st.integers(1, 9),
        st.sampled_from([0, 0, 40, 70, 100]),
    ),
    min_size=1,
    max_size=4,
)


def holds(sizes, asks, choice):
    """Whether this choice of cards works, by playing the pod's start."""

    def within(running):
        use = Counter()
        for position in running:
            for index in choice[position]:
                _, _, memory, cores = asks[position]
                use.update({(index, "mib"): memory, (index, "cores"): cores, (index, "n"): 1})
                use[index, "alone"] += cores == 100
        return all(
            use[i, "mib"] <= size
            and use[i, "cores"] <= 100
            and use[i, "n"] <= (1 if use[i, "alone"] else 48)
            for i, size in enumerate(sizes)
        )

    lasting = [p for p, ask in enumerate(asks) if ask[0] != "init"]
    inits = [p for p, ask in enumerate(asks) if ask[0] == "init"]
    sidecars = [p for p in lasting if asks[p][0] == "sidecar"]
    return within(lasting) and all(within([p, *(s for s in sidecars if s < p)]) for p in inits)


@settings(max_examples=500)
@given(st.lists(st.integers(4, 12), min_size=1, max_size=3), ASKS)
def test_a_pod_is_placed_exactly_when_some_choice_of_cards_works(sizes, asks):
    made = [
        container(f"c{p}", sidecar=role == "sidecar", gpu=count, mem=memory, cores=cores)
        for p, (role, count, memory, cores) in enumerate(asks)
    ]
    apps = [c for c, ask in zip(made, asks, strict=True) if ask[0] == "app"]
    world = World()
    world.add_node("a", *sizes)
    placed = world.schedule(pod("p", container(), *apps, init=[c for c in made if c not in apps]))
    choices = itertools.product(*(itertools.combinations(range(len(sizes)), a[1]) for a in asks))
    assert isinstance(placed, dict) == any(holds(sizes, asks, choice) for choice in choices)
    if isinstance(placed, dict):
        chosen = [{int(uuid[-1]) for uuid, _ in placed[f"c{p}"]} for p in range(len(asks))]
        assert [len(cards) for cards in chosen] == [ask[1] for ask in asks]
        assert holds(sizes, asks, chosen)
