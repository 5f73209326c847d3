"""Remedies beside a queue, teams, gangs and budgets. `make judge-remedies` has generated cases."""

import copy
import gc
from collections import Counter, deque

import msgspec
import numpy as np
import pytest

from consumers.explain.advice import diagnose
from consumers.explain.rehearsal import Rehearsal
from consumers.placement.trial import finish
from consumers.state.pods import GpuPod
from consumers.state.teams import _NOTHING
from gpubus.inputs.nodes import GpuSpec
from gpubus.render.why import draw_answer
from pipeline.cordon import CORDON_PREFIX
from pipeline.quotas import PLUGINS_QUOTA
from tests.explain.test_teams import MARK, drawn
from tests.explain.test_whole_model import asked_why
from tests.support.manifests import gang_labels
from tests.support.quotas import elastic, team
from tests.support.site import NEVER, Site, job, singles

CONTAINERS = dict, list, set, deque, np.ndarray
SLICED = GpuSpec(model="NVIDIA H100 80GB HBM3", memory_mib=81559, reserved_mib=480, mig=True)


async def advice(site, manifest):
    """Each remedy as its steps' kinds, with the pods that they name."""
    answer = await asked_why(site, manifest)
    named = (r.steps for r in answer.remedies)
    return [[f"{s.kind} {(s.pod or '').partition('/')[2]}".strip() for s in each] for each in named]


def owned(manifests, by="ReplicaSet/web-1"):
    kind, name = by.split("/")
    for each in manifests:
        owner = {"kind": kind, "name": name, "uid": by, "controller": True}
        each["metadata"]["ownerReferences"] = [owner]
    return manifests


async def test_the_fourth_in_the_queue_is_told_what_would_really_start_it():
    site, waiting = Site(4), singles("w", 4, gpu=1)
    site.submit(singles("run", 4, gpu=1), *([each] for each in waiting))
    (first,) = await advice(site, waiting[0])
    passing, everybody = await advice(site, waiting[3])
    assert (len(first), passing[0], len(everybody)) == (1, "outrank w0", 4)
    site.end(*(step.split()[1] for step in everybody[:3]))
    assert site.nodes_of("w") == "aaa"
    site.end(everybody[3].split()[1])
    assert site.nodes_of("w") == "aaaa"


async def test_a_priority_that_would_evict_says_whom():
    site = Site(1)
    site.submit(job("run", gpu=1), job("w0", gpu=1, priority=5, spec=NEVER), own := job("p", gpu=1))
    answer = await asked_why(site, own[0])
    assert drawn(draw_answer, answer)[-1] == (
        "1. Give it a priority above 5 (priorityClassName), to pass default/w0: it then starts "
        "on a. That evicts default/run. Work on 1 card(s) stops."
    )


async def test_a_card_that_a_later_pod_would_take_first_is_no_remedy():
    site = Site(2)
    site.submit(singles("run", 2, gpu=1), big := job("big", gpu=2), job("small", gpu=1))
    assert ["remove run0", "remove run1"] not in await advice(site, big[0])
    site.run(13 * 3600, every=3600)  # From now on room is held for it.
    assert ["remove run0", "remove run1"] in await advice(site, big[0])


@pytest.mark.parametrize("count", [1, 8])
async def test_whole_cards_are_not_traded_for_mig_instances(count):
    site = Site(8, [SLICED] * 8)
    site.submit(job("run", gpu=8), trainer := job("trainer", gpu=count))
    assert await advice(site, trainer[0]) == [["remove run"]]


@pytest.mark.parametrize("first", ["ReplicaSet/web-1", "ReplicaSet/web-0"])
async def test_a_replica_is_not_told_to_remove_its_own_kind(first):
    site = Site(2)
    site.submit(owned(job("one", gpu=1), first), owned(job("z", gpu=1), "Job/z"))
    site.submit(second := owned(job("two", gpu=1)))
    answer = await asked_why(site, second[0])
    assert drawn(draw_answer, answer)[-1] == (
        "1. Remove or wait out default/z: it then starts on a. Scale down or suspend the "
        "workload, or it replaces a pod that is removed. Work on 1 card(s) stops."
    )


async def test_a_gang_goes_whole_and_only_if_nothing_smaller_will_do():
    site = Site(8, 8, 8, 8, 2)
    site.submit(job("them/worker", 4, gpu=8), job("pair", gpu=2))
    site.submit(small := job("small", gpu=2), large := job("large", gpu=8, priority=1, spec=NEVER))
    answers = [await asked_why(site, each[0]) for each in (small, large)]
    found = [{r.stopped_cards for r in answer.remedies} - {0} for answer in answers]
    assert (found, len(answers[1].remedies[-1].steps)) == ([{2}, {32}], 4)


async def test_a_pod_that_a_budget_guards_is_left_alone():
    site = Site(2)
    site.submit(job("a-guarded", gpu=1), job("b-free", gpu=1), waiting := job("p", gpu=1))
    assert await advice(site, waiting[0]) == [["remove a-guarded"]]
    spec = {"selector": {"matchLabels": {"app": "a-guarded"}}}
    site.apply({"kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": spec})
    assert await advice(site, waiting[0]) == [["remove b-free"]]


async def test_a_limit_is_raised_by_what_those_ahead_take_too():
    site, waiting = Site(8), singles("ml/w", 2, gpu=1, spec=NEVER)
    site.apply(team("ml", limit={"*": 2}))
    site.submit(singles("ml/run", 2, gpu=1), *([each] for each in waiting))
    (step,) = (await asked_why(site, waiting[1])).remedies[0].steps
    assert (step.text, step.old, step.resource, step.new) == (
        "raise the limit of the Team ml to 4 card(s)",
        "teams.gpubus.io/ml",
        "*",
        "4",
    )


async def test_a_limit_and_a_lack_of_room_are_mended_together():
    site = Site(2)
    site.apply(team("ml", limit={"*": 1}))
    site.submit(job("ml/own", gpu=1), job("other", gpu=1), waiting := job("ml/p", gpu=2))
    assert ["raise-quota", "remove other", "remove own"] in await advice(site, waiting[0])


async def test_a_guarantee_is_raised_where_nothing_is_left_to_borrow():
    site = Site(4)
    site.apply(elastic("ml", 1, key="nvidia.com/gpu", api=PLUGINS_QUOTA.api_version))
    site.submit(job("ml/own", gpu=1), waiting := job("ml/p", gpu=1))
    texts = [s.text for r in (await asked_why(site, waiting[0])).remedies for s in r.steps]
    assert "raise nvidia.com/gpu in spec.min of the ElasticQuota ml/team to 2" in texts


async def test_an_obstacle_that_is_no_question_of_room_comes_with_the_room():
    site, gates = Site(2), {"schedulingGates": [{"name": "example.com/ok"}]}
    site.apply(team("ml", guarantee={"*": 1}))
    site.submit(job("run", gpu=2), gated := job("gated", gpu=1, spec=gates))
    assert await advice(site, gated[0]) == [["ungate", "remove run"]]
    site.submit(alone := job("m", gpu=1, labels=gang_labels("g", 2)))
    assert [each[0] for each in await advice(site, alone[0])] == ["add-members", "shrink-gang"]
    site.end("m")
    site.submit(marked := job("marked", gpu=1, labels=MARK))
    assert await advice(site, marked[0]) == [["unmark", "remove run"]]


async def test_a_cure_that_would_not_do_is_a_note_and_no_remedy():
    site, gates = Site(1), {"schedulingGates": [{"name": "example.com/ok"}]}
    site.submit(gated := job("gated", gpu=8, spec=gates))
    answer = await asked_why(site, gated[0])
    assert (answer.remedies, "It then needs more" in answer.notes[0]) == ([], True)


def editable(root):
    """The containers and objects within reach that anybody may change in place, by identity."""
    found, due = {}, [root]
    while due:
        each = due.pop()
        own = type(each).__module__.startswith("consumers.") and not isinstance(each, str | int)
        value = isinstance(each, tuple) or hasattr(each, "__struct_fields__")
        if isinstance(each, GpuPod):
            found[id(each)] = each
        elif hasattr(each, "__func__"):
            due.append(each.__self__)
        elif id(each) not in found and not value and (own or isinstance(each, CONTAINERS)):
            found[id(each)] = each
            due += gc.get_referents(each)
    return found


async def test_a_rehearsal_shares_nothing_with_the_view_and_changes_nothing_in_it():
    site = Site(2, 2, has={"rdma/hca": 1})
    site.apply(team("ml", guarantee={"*": 2}, limit={"*": 2}))
    site.submit(job("net", gpu=2, needs={"rdma/hca": 2}))
    site.submit(job("ml/gang", 2, gpu=1), singles("run", 2, gpu=1), waiting := job("p", 2, gpu=1))
    quotas, (_, fork) = site.view.quotas, finish(site.scheduler.fork())
    values = [*quotas._sizes.values(), *(c for own in quotas.costs.values() for c in own.values())]
    fork.evaluation.index.catch_up()
    read_only = [*values, site.scheduler._settings, *vars(site.scheduler._given_policy).values()]
    fork.queue.demand.catch_up()
    shared = editable(site.scheduler).keys() & editable(fork).keys()
    shared -= editable([*read_only, _NOTHING]).keys()
    assert not any(editable(fork)[each] for each in shared)  # Defaults may be empty maps.

    def state():
        view = site.view
        return copy.deepcopy((list(view.ledger), dict(view.pods), view.residents.all, view.now))

    before = state()
    assert await advice(site, waiting[0])
    assert state() == before


def test_a_fork_has_what_happened_while_it_was_made():
    site = Site(2, 2)
    site.submit(singles("run", 4, gpu=1), job("p", gpu=1))
    forking = site.scheduler.fork()
    next(forking)
    site.view.pod_evicted("run0")
    next(forking)
    site.cluster.end("run1")
    view, scheduler = finish(forking)
    scheduler.evaluation.index.catch_up()
    assert (view.pods["run0"].terminating, "run1" in view.pods) == (True, True)
    assert scheduler.evaluation.index.free_cards == 0


def test_the_copies_are_freed_without_the_garbage_collector():
    site, waiting = Site(8, 8), singles("ml/w", 200, gpu=1)
    site.apply(team("ml", guarantee={"*": 2}))
    site.submit(singles("run", 16, gpu=1), waiting)
    gc.collect()
    gc.disable()
    try:
        stage = Rehearsal(*finish(site.scheduler.fork()), "w2")
        assert diagnose(stage, site.cluster.pods["w2"], 3, []).remedies
        del stage
        kinds = Counter(type(each).__name__ for each in gc.get_objects())
        gc.collect()
        kinds -= Counter(type(each).__name__ for each in gc.get_objects())
    finally:
        gc.enable()
    assert not kinds.keys() & {"Entry", "Reports", "Replicas"}


def test_a_card_that_comes_back_is_kept_for_the_job_that_was_hopeless_without_it():
    site = Site(2)
    node = msgspec.to_builtins(site.cluster.nodes["a"].manifest()) | {"kind": "Node"}
    cordon = {CORDON_PREFIX + site.cluster.nodes["a"].cards[1].uuid: "fan"}
    site.cluster.apply(node | {"metadata": node["metadata"] | {"annotations": cordon}})
    site.submit(job("run", gpu=1), job("big", gpu=2, priority=5, spec=NEVER), job("small", gpu=1))
    site.cluster.apply(node)
    site.run(1)
    assert (site.nodes_of("small"), site.earmarks()["big"]) == ("", "a")


async def test_no_priority_is_advised_that_a_class_cannot_have():
    site, top = Site(1), 2_000_000_000
    site.submit(job("run", gpu=1), job("system", gpu=1, priority=top, spec=NEVER))
    site.submit(waiting := job("p", gpu=1))
    assert await advice(site, waiting[0]) == []
