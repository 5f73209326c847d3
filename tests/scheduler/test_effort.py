"""The scheduler rests when nothing can change, and works in short slices. Calls are counted."""

from unittest.mock import patch

import pytest

from consumers.placement import trial
from consumers.placement.evaluation import Evaluation
from consumers.placement.guarded import Guarded
from consumers.placement.index import Index
from consumers.placement.trial import Trial
from consumers.scheduler import allocator, earmark_finder, shares
from consumers.scheduler.allocator import Allocator
from consumers.scheduler.earmark_finder import EarmarkFinder
from consumers.scheduler.eviction import moves, preemptor
from consumers.scheduler.eviction.on_node import NodeSearch
from consumers.scheduler.eviction.search import Search
from consumers.scheduler.order import Order
from consumers.scheduler.queue import Queue
from tests.support.gangs import members
from tests.support.manifests import container, waiter
from tests.support.quotas import elastic, member
from tests.support.reclaiming import movable
from tests.support.site import NEVER, apart_from
from tests.support.stepping import Stepper


def counting(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def backlog():
    """Pods and a gang that lack room, one that is kept from held room, and one that minds others."""
    rig = Stepper(2, 2)
    rig.world.end("b0")
    rig.start("b", waiter("share", mem=60), waiter("tiny", mem=10))
    rig.wait(waiter("high", priority=5, gpu=2, spec=NEVER), waiter("higher", priority=6, gpu=2, spec=NEVER))  # fmt: skip
    rig.wait(waiter("kept", mem=20), waiter("half", mem=50), waiter("whole", gpu=1))
    rig.wait(*members("g", 2, gpu=1))
    rig.actions(after=1)
    return rig


def tried(rig, after=0):
    """The jobs for which the next steps look at nodes."""
    with counting(Allocator, "_try") as tries:
        rig.actions(after)
    return sorted(call.args[2].pods[0].name for call in tries.call_args_list)


def test_nobody_is_tried_again_while_nothing_changes():
    rig = backlog()
    assert [tried(rig, after) for after in (0, 1, 5)] == [[]] * 3
    with counting(Order, "__init__") as orders, counting(Allocator, "_pass") as passes:
        rig.actions(after=0.5)
        rig.wait(rig.world.manifests["whole"])
    assert (orders.call_count, passes.call_count) == (0, 0)


def test_a_small_gap_is_offered_only_to_pods_that_could_be_small_enough():
    rig = backlog()
    rig.world.end("tiny")
    assert tried(rig) == ["kept"]
    assert tried(rig, after=1) == []


def test_a_new_pod_behind_like_ones_and_a_plain_pod_cost_no_try():
    rig = backlog()
    rig.world.offer(waiter("whole2", gpu=1))
    rig.start("a", waiter("plain"))
    assert tried(rig) == []


def test_a_plain_pod_costs_a_try_only_of_those_who_mind_their_neighbours():
    rig = backlog()
    rig.wait(waiter("shy", mem=50, spec=apart_from("noisy")))
    rig.actions()
    rig.start("a", waiter("plain"))
    assert [tried(rig), tried(rig)] == [["shy"], []]


def test_one_try_answers_for_a_line_and_no_place_is_sought_where_cards_are_too_few():
    rig = Stepper(2, 2)
    rig.wait(*(waiter(f"p{n}", mem=50) for n in range(9)), *members("g", 2, priority=1, gpu=2, spec=NEVER))  # fmt: skip
    rig.actions()
    rig.add("c", 1)
    with counting(allocator, "place") as places:
        assert tried(rig) == ["g0", "p0", "p1", "p2"]
    assert [len(call.args[1]) for call in places.call_args_list] == [1, 1, 1]


def test_a_step_gives_out_sixteen_places_and_searches_for_no_victim_meanwhile():
    rig = Stepper(1)
    rig.wait(*(waiter(f"p{n:02}", priority=5, gpu=1) for n in range(40)))
    rig.add("b", 32)
    with counting(Search, "run") as searches:
        rig.scheduler.step(0)
    assert (len(rig.held()), rig.scheduler.busy, searches.call_count) == (16, True, 0)


def test_a_step_tries_32_lines_in_vain():
    rig = Stepper(1)
    rig.wait(waiter("first", gpu=1))
    for number in range(40):
        rig.world.offer(waiter(f"p{number}", mem=10 + number))
    with counting(Allocator, "_try") as tries:
        rig.scheduler.step(0)
        assert (tries.call_count, rig.scheduler.busy) == (32, True)
        rig.scheduler.step(0)
        assert (tries.call_count, rig.scheduler.busy) == (40, False)


def test_a_long_pass_goes_on_where_its_last_slice_stopped():
    rig = Stepper(1)
    rig.wait(waiter("first", gpu=1))
    for number in range(80):
        rig.world.offer(waiter(f"p{number}", mem=10 + number))
    with counting(Allocator, "_try") as tries, counting(Allocator, "_hopeful") as scans:
        rig.actions()
    assert (tries.call_count, scans.call_count) == (80, 1)


def test_like_pods_are_refused_on_one_judgement():
    rig = Stepper(1, 1)
    with counting(Evaluation, "judge") as judgements:
        verdicts = [rig.world.filter(waiter(f"p{n}", gpu=1), ["a", "b"][:: (-1) ** n]) for n in range(4)]  # fmt: skip
        rig.later(1)
        verdicts.append(rig.world.filter(waiter("late", gpu=1)))
    assert judgements.call_count == 2
    assert all(each is verdicts[0] for each in verdicts)


def test_earmarks_are_worked_out_only_for_a_pod_that_could_be_kept_out():
    rig = Stepper(2, 2)
    rig.wait(waiter("big", priority=5, gpu=2, spec=NEVER))
    rig.world.end("a0")
    with counting(Trial, "place") as places:
        assert rig.filter(waiter("higher", priority=9, gpu=1)) == ["a"]
    assert [c.args[0].pods[0].name for c in places.call_args_list if type(c.args[0]) is not Trial] == []  # fmt: skip


def test_earmarks_are_chosen_afresh_from_what_is_known_of_unchanged_nodes():
    rig = Stepper(2, 2, 2)
    rig.wait(waiter("p", priority=5, gpu=2), waiter("q", priority=5, gpu=2))
    rig.earmarks()
    rig.later(299)
    with (
        counting(EarmarkFinder, "_tally") as tallies,
        counting(Trial, "place") as places,
        counting(earmark_finder, "join") as joins,
    ):
        assert len(rig.earmarks()) == len(rig.earmarks()) == 2
        assert places.call_count == 0
        rig.world.end("a0")
        assert len(rig.earmarks()) == 2
    assert (tallies.call_count, places.call_count, joins.call_count) == (1, 2, 1)


def test_a_job_stays_possible_with_no_look_until_more_than_gpu_pods_have_changed():
    rig = Stepper(1, host={"cpu": "8"})
    rig.wait(waiter("p", gpu=1, cpu=6))
    rig.order()
    (line,), finder = rig.scheduler.queue.lines.values(), rig.scheduler.ranking.finder
    assert finder.possible(line, 0)
    with counting(Trial, "place") as places:
        assert (finder.possible(line, 1000), places.call_count) == (True, 0)
    rig.start("a", waiter("plain", cpu=4))
    rig.scheduler.evaluation.index.catch_up()
    assert not finder.possible(line, 1000)


def test_upkeep_comes_in_slices_and_remembers_the_pods_for_a_plan():
    rig = Stepper(1)
    rig.wait(waiter("p", gpu=1))
    rig.world.idle()
    for number in range(40):
        rig.add(f"n{number}", 1)
    with counting(EarmarkFinder, "_tally") as tallies:
        assert [rig.scheduler.tend() for _ in range(2)] == [True, True]
        assert tallies.call_count == 0
        rig.world.idle()
    assert (tallies.call_count, len(rig.scheduler.studied)) == (40, 2)


NO_RIGHT = {
    "an equal": lambda rig: waiter("p", gpu=1),
    "a pod that never preempts": lambda rig: waiter("p", priority=5, gpu=1, spec=NEVER),
    "an owner, while nobody borrows": lambda rig: rig.quotas(elastic("o", 1), elastic("default", 1)) or member("o", gpu=1),
    "a pod for which too little is free to move any": lambda rig: rig.add("b", 1) or rig.start("b", movable("x", mem=10)) or waiter("p", gpu=1),
    "a gang for which too little is": lambda rig: rig.add("b", 1) or rig.start("b", movable("x", mem=10)) or rig.wait(waiter("g0", gang="g", size=2, mem=95, cores=50)) or waiter("g1", gang="g", size=2, mem=95, cores=50),
}  # fmt: skip


@pytest.mark.parametrize("prepare", NO_RIGHT.values(), ids=list(NO_RIGHT))
def test_no_search_begins_for(prepare):
    rig = Stepper(1)
    rig.wait(prepare(rig))
    with counting(Search, "run") as searches:
        assert rig.eviction() is None
    assert searches.call_count == 0


def test_a_long_search_pauses_so_that_calls_can_be_answered():
    rig = Stepper(*[8] * 4)
    rig.wait(*members("g", 4, priority=5, gpu=8))
    rig.world.due()
    slices = []
    with counting(Trial, "ways") as fits:
        while not rig.scheduler.step(0):
            assert rig.scheduler.busy
            slices.append(fits.call_count - sum(slices))
    assert 0 < max(slices) <= 20


def test_a_node_is_searched_once_for_like_members_and_never_if_nobody_there_may_go():
    rig = Stepper(1, 1, 1, 1)
    rig.add("x", 1)
    rig.start("x", waiter("peer", priority=5, gpu=1))
    rig.wait(*members("g", 3, priority=5, gpu=1))
    with counting(NodeSearch, "run") as searches:
        assert rig.victims() == ["a0", "b0", "c0"]
    assert sorted(call.args[0]._node for call in searches.call_args_list) == list("aabbc")


def test_like_members_that_do_not_fit_are_not_rearranged():
    rig = Stepper()
    for name in "abcd":
        rig.add(name, 1)
    rig.wait(*members("g", 4, size=5, mem=60))
    with counting(Trial, "ways") as fits:
        rig.wait(waiter("g4", gang="g", size=5, mem=60))
    assert fits.call_count <= 2 * 8


def unlike(rig, *sizes):
    pods = [waiter(f"g{n}", gang="g", size=len(sizes), gpu=size) for n, size in enumerate(sizes)]
    pods = [rig.world.offer(manifest) for manifest in pods]
    evaluation = rig.scheduler.evaluation
    rows = evaluation.rows(list(rig.nodes))
    found = Trial(evaluation, pods, lambda pod: rows, dict, None)
    return trial.finish(found.place()), found.fits


def test_the_search_for_an_arrangement_has_a_bound_and_ends_early_where_it_can(monkeypatch):
    monkeypatch.setattr(trial, "MOST_FITS", 100)
    rig = Stepper()
    for name in "abcdef":
        rig.add(name, 5)
    placed, fits = unlike(rig, *[4] * 3, *[3] * 4)
    assert (placed, 100 < fits < 180) == (None, True)
    for sizes in ([6, 1], [*[3] * 7, 1]):
        placed, fits = unlike(rig, *sizes)
        assert (placed, fits < 50) == (None, True)


def test_a_freed_card_is_offered_only_to_jobs_for_which_it_could_be_enough():
    rig = Stepper(2, 2)
    two = [container("one", gpu=1), container("other", gpu=1, mem=101)]
    rig.wait(waiter("pair", gpu=2), waiter("large", mem=101), *members("g", 2, gpu=1))
    rig.wait(waiter("mixed") | {"spec": waiter("mixed")["spec"] | {"containers": two}})
    rig.actions()
    rig.world.end("a0")
    assert [tried(rig), tried(rig, after=1)] == [[], []]


def test_no_place_is_sought_on_cards_that_are_held_or_on_a_node_that_has_no_room():
    rig = Stepper(3, 1, host={"cpu": "8"})
    rig.wait(waiter("big", priority=5, gpu=3, spec=NEVER), waiter("p", gpu=1), waiter("q", gpu=2))
    rig.wait(waiter("greedy", priority=9, mem=1, cpu=9, spec=NEVER))
    rig.actions()
    rig.world.end("a0", "a1")
    with counting(allocator, "place") as places:
        assert tried(rig) == ["p", "q"]
    assert places.call_count == 0


def test_a_gang_that_waits_for_more_room_is_tried_once_a_second():
    rig = Stepper(1)
    rig.add("b", 1)
    rig.wait(*members("g", 2, mem=60))
    rig.actions(after=1)
    assert [tried(rig, after) for after in (0.5, 0.5, 0.5)] == [[], ["g0"], []]


def test_once_a_pod_is_placed_the_lines_that_cannot_use_the_rest_are_not_tried():
    rig = Stepper(1)
    rig.wait(*(waiter(f"p{n}", mem=60 + n) for n in range(5)))
    rig.actions()
    rig.world.end("a0")
    assert tried(rig) == ["p0"]


def test_like_jobs_that_cannot_hold_room_are_looked_at_once():
    rig = Stepper(2)
    rig.wait(*(waiter(f"p{n}", priority=5, gpu=2) for n in range(9)))
    rig.order()
    with counting(Trial, "place") as places, counting(EarmarkFinder, "hopeful") as hopes:
        assert list(rig.earmarks()) == ["p0"]
    assert (places.call_count, hopes.call_count) == (2, 1)


def test_a_node_search_asks_once_about_each_set_and_only_about_one_cards_pods():
    rig = Stepper()
    rig.add("a", 2)
    rig.start("a", *(waiter(f"x{n}", mem=50) for n in range(4)))
    rig.wait(waiter("urgent", priority=5, mem=50))
    with (
        counting(NodeSearch, "_spare") as spares,
        counting(NodeSearch, "_smallest_allowed") as sets,
    ):
        assert len(rig.victims()) == 1
    assert ([len(call.args[1]) for call in spares.call_args_list], sets.call_count) == ([2] * 4, 0)


def test_no_sets_are_tried_where_all_who_may_go_would_not_be_enough():
    rig = Stepper()
    rig.add("a", 1)
    rig.start("a", waiter("peer", priority=5, mem=50), *(waiter(f"x{n}", mem=10) for n in range(5)))
    rig.wait(waiter("urgent", priority=5, mem=60))
    rig.world.due()
    with counting(NodeSearch, "_fits") as fits:
        assert rig.victims() is None
    assert fits.call_count == 2


def test_a_pod_that_has_nowhere_to_go_is_not_weighed_for_a_move():
    rig = Stepper()
    for name, pod in {"a": movable("x", mem=60), "b": waiter("y", mem=60)}.items():
        rig.add(name, 1)
        rig.start(name, pod)
    rig.wait(waiter("p", mem=70))
    with counting(moves, "rehouse") as rehousings, counting(Search, "run") as searches:
        assert rig.victims() is None
    assert (searches.call_count, rehousings.call_count) == (1, 0)


def test_the_teams_standing_is_worked_out_once_for_all_lines():
    rig = Stepper(1)
    rig.quotas(elastic("o", 1, key="nvidia.com/gpumem"), elastic("x", 9, key="nvidia.com/gpumem"))
    rig.wait(*(member(f"o{n}", priority=5, mem=n + 2, spec=NEVER) for n in range(3)))
    with counting(shares, "divide") as parts:
        rig.actions()
    assert parts.call_count == 1


def test_an_owner_searches_once_if_no_budget_is_in_its_way():
    rig = Stepper()
    rig.quotas(elastic("o", 1), elastic("x", 0))
    rig.add("a", 1)
    rig.start("a", member("x", mem=10), waiter("peer", priority=1, mem=50))
    rig.wait(member("o", mem=90))
    with counting(Search, "run") as searches:
        assert rig.victims() is None
    assert searches.call_count == 1


def test_a_team_that_is_exactly_at_its_guarantee_is_not_searched():
    rig = Stepper()
    rig.quotas(*(elastic(team, 100, key="nvidia.com/gpumem") for team in "ox"))
    rig.add("a", 1)
    rig.start("a", member("x", gpu=1))
    rig.wait(member("o", gpu=1))
    with counting(Search, "run") as searches:
        assert rig.victims() is None
    assert searches.call_count == 0


def test_a_repeated_refusal_changes_nothing_in_the_queue_and_unlike_pods_are_each_judged_once():
    rig, pods = Stepper(1), [waiter("p", gpu=1), waiter("q", mem=1)]
    rig.wait(*pods)
    rig.actions(after=1)
    with counting(Queue, "_stand") as stands, counting(Evaluation, "judge") as judgements:
        for manifest in pods * 3:
            rig.placer.filter(rig.view.pods[f"uid-{manifest['metadata']['name']}"], ["a"], now=1)
    assert (stands.call_count, judgements.call_count) == (0, 2)


def test_like_pods_share_what_is_worked_out_from_an_offer():
    rig = Stepper(1, 1)
    with counting(Evaluation, "before_cards") as checks:
        for number in range(3):
            rig.filter(waiter(f"p{number}", gpu=1), ["a"])
        rig.filter(waiter("everywhere", mem=1))
    assert checks.call_count == 1


@pytest.mark.parametrize("over", [1, 2])
def test_a_pod_that_the_queue_has_placed_is_not_judged_on_every_node(over):
    rig = Stepper(1, shortlist_over=over, shortlist_size=1)
    rig.wait(waiter("big", gpu=2))
    for name in "bc":
        rig.add(name, 1)
    with counting(Evaluation, "judge") as judgements:
        assert (rig.filter(waiter("p", gpu=1)), judgements.call_count) == (["b"], 0)


def test_what_is_free_for_moves_is_added_up_once_for_all_lines():
    rig = Stepper()
    rig.add("a", 1)
    rig.start("a", movable("x", gpu=1))
    rig.wait(*(waiter(f"p{n}", mem=n + 1) for n in range(3)))
    with counting(Index, "everything") as sums, counting(Search, "run") as searches:
        rig.actions()
    assert (sums.call_count <= 1, searches.call_count) == (True, 0)


def test_a_scheduler_is_at_rest_until_it_has_work_and_its_policy_studies_new_pods():
    rig = Stepper()
    assert not rig.scheduler.busy
    rig.add("a", 1)
    rig.world.offer(waiter("p", gpu=1))
    with counting(Guarded, "study") as studies:
        rig.view.await_list("quota")
        assert (rig.scheduler.tend(), studies.call_count) == (False, 0)
        rig.view.listed("quota")
        rig.world.idle()
    assert [len(call.args[1]) for call in studies.call_args_list] == [1]


def test_the_tally_of_nodes_comes_in_slices_too():
    rig = Stepper(1, 1, 1)
    rig.scheduler.evaluation.index.catch_up()
    finder = rig.scheduler.ranking.finder
    assert [finder.catch_up(0, 2) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(("free", "want"), [(3, 0), (4, 1)])
def test_spare_cards_are_counted_by_pool_only_if_the_whole_cluster_has_enough(free, want):
    rig = Stepper(*[2] * 4)
    rig.wait(waiter("p", age=700, gpu=2), waiter("q", age=600, gpu=2, annotations={"nvidia.com/use-gputype": "T4"}))  # fmt: skip
    rig.world.end(*(f"{node}0" for node in "abcd"[:free]))
    with counting(EarmarkFinder, "pool") as pools:
        rig.earmarks()
    assert pools.call_count == want


def test_stopping_pods_on_other_nodes_are_ruled_out_all_at_once():
    rig = Stepper(1, 8)
    rig.stop("a0", *(f"b{n}" for n in range(8)))
    rig.wait(waiter("urgent", priority=5, gpu=1, annotations={"nvidia.com/use-gpuuuid": "a-0"}))
    with counting(Search, "_place") as places:
        assert rig.victims() == []
    assert places.call_count == 4  # To find its room, twice to need fewer pods, and to confirm.


def test_a_pod_that_lacks_cpu_too_is_not_searched_for_card_by_card():
    rig = Stepper()
    rig.add("a", 2, host={"cpu": "4"})
    rig.start("a", *(waiter(f"x{n}", mem=50, cpu=1) for n in range(4)))
    rig.turn_away(waiter("urgent", priority=5, mem=50, cpu=1))
    with counting(NodeSearch, "_spare") as spares:
        assert len(rig.victims()) == 1
    assert {len(call.args[1]) for call in spares.call_args_list} == {4}


def test_a_job_is_not_tried_while_empty_cards_are_too_few_for_its_largest_container():
    rig = Stepper(2)
    rig.world.end("a0")
    rig.wait(waiter("first", gpu=2))
    rig.world.offer(waiter("p", gpu=1, init=[container("large", gpu=2)]))
    assert tried(rig) == []


def test_a_long_search_delays_no_other_job(monkeypatch):
    monkeypatch.setattr(preemptor, "_PATIENCE", 8)
    rig = Stepper(*[8] * 4)
    rig.wait(*members("g", 24, priority=9, gpu=1), waiter("p", priority=5, gpu=1))
    first = rig.eviction()
    rig.carry_out(first)
    assert [first.job, rig.eviction().job] == ["uid-p", "default/g"]


def test_kinds_of_job_that_could_never_run_do_not_slow_the_retries_of_one_behind_them():
    rig = Stepper(1)
    rig.view.stopping.pass_over("uid-a0", 5)
    rig.wait(*(waiter(f"huge{n}", age=9, priority=5, mem=101 + n) for n in range(320)))
    rig.wait(waiter("p", priority=5, mem=100))
    assert not any(rig.eviction(after=0.1) for _ in range(40))
    assert any(rig.eviction(after=0.1) for _ in range(40))
