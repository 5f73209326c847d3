"""A what-if changes only itself, and places a job's pods within its quota."""

from itertools import islice

import pytest

from consumers.placement.evaluation import Placed, no_earmarks
from consumers.placement.trial import Trial, finish, place
from consumers.state.refusals import Refusal
from tests.support.manifests import container, waiter
from tests.support.quotas import capped
from tests.support.site import HOST, apart_from, near
from tests.support.stepping import Stepper, on_card


def cluster(**nodes):
    rig = Stepper()
    for name, sizes in nodes.items():
        rig.node(name, sizes, labels={HOST: name})
    return rig


def of_app(name, app, **options):
    manifest = waiter(name, **options)
    manifest["metadata"]["labels"]["app"] = app
    return manifest


def trial_of(rig, *manifests):
    evaluation, pods = rig.scheduler.evaluation, list(map(rig.world.offer, manifests))
    rows = evaluation.rows(list(rig.nodes))
    return Trial(evaluation, pods, lambda pod: rows, no_earmarks, evaluation.quota_cost.room(pods))


def placed(rig, *manifests):
    found = finish(trial_of(rig, *manifests).place())
    return found and "".join(node for _, node, _ in sorted(found, key=lambda each: each.pod.name))


def booked(trial):
    return [card.load.memory_mib for card in trial.node("a").cards]


def test_a_pod_can_be_taken_away_and_put_back():
    rig = cluster(a=[100])
    rig.start("a", of_app("x", "noisy", mem=30), waiter("y", mem=20))
    trial = trial_of(rig, waiter("p", mem=1, spec=apart_from("noisy")))
    x, y, (pod,) = rig.view.ledger.get("uid-x"), rig.view.ledger.get("uid-y"), trial.pods

    def state():
        return booked(trial), trial.unwelcome(pod, "a"), trial.is_gone(x), trial.touched()

    before, version = state(), trial.version("a")
    assert before == ([50], Refusal.ANTI_AFFINITY, False, [])
    trial.remove([x, y])
    trial.restore([y])
    assert (state(), rig.world.charged("a")) == (([20], None, True, ["a"]), [50])
    assert trial.version("a") != version
    trial.restore([x])
    assert (state(), trial.version("a")) == (before, version)


def test_a_pod_can_be_placed_and_taken_back():
    rig = cluster(a=[100])
    trial = trial_of(rig, *(of_app(name, "g", mem=40, spec=apart_from("g")) for name in "pq"))
    first, second = trial.pods
    trial.add(Placed(first, "a", next(trial.ways(first, "a"))))
    assert (booked(trial), list(trial.ways(second, "a")), trial.touched()) == ([40], [], ["a"])
    trial.pop()
    assert (booked(trial), len(list(trial.ways(second, "a"))), trial.touched()) == ([0], 1, [])
    assert (trial.placed, trial.fits) == ([], 4)


def test_the_pods_of_a_trial_are_not_their_own_neighbours():
    rig, manifest = cluster(a=[100, 100]), of_app("p", "g", gpu=1, spec=apart_from("g"))
    assert (rig.filter(manifest), placed(rig, manifest)) == (["a"], "a")


def test_the_cluster_is_taken_as_it_was_at_the_first_look():
    rig = cluster(a=[100])
    trial = trial_of(rig, waiter("p", mem=1))
    facts = trial.facts("a")
    rig.start("a", waiter("late", mem=30))
    assert trial.facts("a") is facts


def test_cards_that_are_alike_are_one_way():
    rig = cluster(a=[100, 100, 100, 200])
    rig.start("a", waiter("x", mem=10, **on_card("a-2")))
    trial = trial_of(rig, waiter("p", mem=50))
    ways = [share.uuid for each in trial.ways(*trial.pods, "a") for share in each.shares()]
    assert (ways, booked(trial)) == (["a-2", "a-0", "a-3"], [0, 0, 10, 0])


def test_the_hardest_pods_are_placed_first_and_those_that_need_another_last():
    asks = [{"gpu": 2, "mem": 1}, {"gpu": 1}, {"nvidia.com/mig-3g.40gb": 1}, {"nvidia.com/mig-1g.10gb": 1}, {"mem": 60}, {"percent": 50}, {"mem": 40}]  # fmt: skip
    pods = [waiter(f"p{n}", **each) for n, each in enumerate(asks)]
    pods.append(waiter("p7", gpu=4, spec=near("leader")))
    trial = trial_of(cluster(a=[100]), *pods[::-1])
    assert [pod.name for pod in trial.pods] == [f"p{n}" for n in range(8)]


def test_only_pods_that_can_stand_in_for_each_other_are_of_one_kind():
    trial = trial_of(cluster(a=[100]), waiter("p", mem=9), waiter("q", mem=9), waiter("r", mem=8))
    assert [trial.kind(pod)[0] for pod in trial.pods] == [0, 0, 1]


@pytest.mark.parametrize(("most", "want"), [(199, None), (499, None), (500, "ab"), (800, "ab")])
def test_the_cards_of_all_pods_together_cost_no_more_than_the_quota(most, want):
    rig = cluster(a=[100], b=[400, 400])
    rig.quotas(capped("default", mem=most))
    found = placed(rig, waiter("p", gpu=1), waiter("q", gpu=1))
    assert (found and "".join(sorted(found))) == want


@pytest.mark.parametrize(("most", "want"), [(119, None), (120, "ab")])
def test_the_first_pods_leave_enough_quota_for_the_last(most, want):
    rig = cluster(a=[100], b=[100])
    rig.quotas(capped("default", mem=most))
    assert placed(rig, waiter("p", mem=60), waiter("q", mem=60)) == want


def test_a_node_is_filled_before_the_next_and_a_gap_is_not_forgotten():
    rig = cluster(a=[100] * 3, b=[100] * 3)
    assert (
        placed(rig, *(waiter(f"p{n}", gpu=size) for n, size in enumerate([2, 2, 1, 1]))) == "abab"
    )


def test_a_leader_goes_where_its_followers_have_room():
    rig = cluster(a=[100], b=[100] * 3)
    followers = [waiter(name, gpu=1, spec=near("leader")) for name in "qr"]
    assert placed(rig, *followers, of_app("p", "leader", gpu=1)) == "bbb"


def test_like_pods_that_attract_each_other_begin_where_all_of_them_fit():
    rig = cluster(a=[100], b=[100] * 2, c=[100] * 3, d=[100] * 2, e=[100] * 2)
    assert placed(rig, *(of_app(name, "g", gpu=1, spec=near("g")) for name in "pqr")) == "ccc"


def test_a_node_that_is_freed_is_used_only_if_the_pod_accepts_it():
    rig = cluster(a=[100], b=[100])
    rig.start("a", waiter("x", gpu=1))
    evaluation, gone = rig.scheduler.evaluation, [rig.view.ledger.get("uid-x")]
    rows = evaluation.rows(["a", "b"])
    for node in "ab":
        pod = rig.world.offer(waiter(f"on-{node}", gpu=1, on=node))
        assert [each.node for each in place(evaluation, [pod], lambda _: rows, gone=gone)] == [node]
    assert place(evaluation, [], lambda _: rows) == []


@pytest.mark.parametrize(("most", "want"), [(899, None), (900, "abb")])
def test_what_one_pods_cards_cost_is_no_longer_there_for_the_next(most, want):
    rig = cluster(a=[100], b=[400, 400])
    rig.quotas(capped("default", mem=most))
    found = placed(rig, *(waiter(name, gpu=1) for name in "pqr"))
    assert (found and "".join(sorted(found))) == want


def test_after_a_dead_end_the_pod_that_met_it_goes_first():
    rig = cluster(**{name: [100] for name in "abcdef"})
    pods = [*(waiter(f"p{n}", gpu=1) for n in range(5)), waiter("tied", mem=1, on="a")]
    trial = trial_of(rig, *pods)
    assert (finish(trial.place())[0].pod.name, trial.fits < 50) == ("tied", True)


def test_a_pod_is_as_hard_to_place_as_its_largest_container():
    mixed = waiter("mixed", mem=1, init=[container("first", mem=90)])
    assert trial_of(cluster(a=[100]), waiter("half", mem=50), mixed).pods[0].name == "mixed"


def test_a_search_pauses_after_each_pod_and_like_pods_get_one_pass():
    trial = trial_of(cluster(a=[100], b=[100]), *(waiter(name, gpu=1) for name in "pq"))
    assert len(list(trial.place())) >= 1
    trial = trial_of(cluster(a=[100], b=[100]), *(waiter(name, gpu=1) for name in "pqr"))
    assert (finish(trial.place()), trial.fits <= 6) == (None, True)


def test_whole_cards_of_the_kubelets_choice_are_one_way():
    rig = Stepper()
    rig.add("a", 2, mode="observe")
    trial = trial_of(rig, waiter("p", gpu=1))
    assert len(list(islice(trial.ways(*trial.pods, "a"), 3))) == 1
