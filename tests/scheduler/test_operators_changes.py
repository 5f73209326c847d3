"""Operators' gangs as their objects change, their pods are replaced, and their input is odd."""

import msgspec
import pytest

from consumers.explain.queue import QueueReport
from consumers.scheduler.eviction.stalled import STALLED_AFTER_S
from pipeline.gangs import GangEviction
from pipeline.pod_groups import PodGroupObject, read_group
from tests.scheduler.test_operators import CARD, CPU, OUT, cards_of, of_job, pod_group
from tests.support.manifests import gang_labels
from tests.support.operators import (
    Operators,
    job_set,
    leader_worker_set,
    pytorch_job,
    ray_cluster,
    replicated,
    template,
)
from tests.support.site import ZONE, Site, job, singles


def test_a_leader_does_not_wait_for_workers_without_gpus_that_wait_for_it():
    site = Operators(1)
    site.create(leader_worker_set("x", 1, 3, CPU, CARD, ready=True))
    assert site.nodes_of("x") == "aaa"


def test_a_launcher_does_not_make_up_for_an_evicted_worker():
    site, labels = Operators(4), gang_labels("g", 5)
    launcher = replicated("l", 1, template(labels), after={"w": "Ready"})
    site.create(job_set("x", replicated("w", 4, template(labels, gpu=1)), launcher))
    site.submit(job("urgent", priority=9, gpu=1))
    site.run(5)
    assert (site.nodes_of("urgent"), cards_of(site, "x")) == ("a", "")


@pytest.mark.parametrize("kind", ["JobSet", "LeaderWorkerSet"])
def test_no_room_is_counted_on_in_a_zone_that_another_group_has_to_itself(kind):
    site = Operators(4, 2, zones="xy")
    if kind == "JobSet":
        first = job_set("own", replicated("w", 2, template(gpu=1, on="a")), exclusive=True)
        second = job_set("x", replicated("d", 1, CARD), replicated("w", 2, CARD), in_order=True)
    else:
        first = leader_worker_set("own", 1, 2, template(gpu=1, on="a"), exclusive=True)
        second = leader_worker_set("x", 1, 3, CARD, ready=True)
    site.create(first, second)
    assert (cards_of(site, "own"), cards_of(site, "x"), site.held()) == ("aa", "", "")


def test_a_job_that_is_made_again_under_its_name_stays_one_gang():
    site = Site(2)
    old, new = (of_job("x", 2, gang_labels("g", 2)) for _ in range(2))
    for each in new:
        each["metadata"] |= {"uid": each["metadata"]["uid"] + "+"}
        each["metadata"]["ownerReferences"][0]["uid"] = "again"
    site.submit(old)
    site.cluster.delete("x0")
    site.cluster.delete("x1")
    site.submit(new)
    site.cluster.delete("x0")  # The kubelet reports on it once more.
    site.submit(new[:1])
    site.end("x0", "x1")
    site.run(2)
    assert site.nodes_of("x") == "aa"


def scale(site, workers, **more):
    given = ray_cluster("x", workers, CARD)
    given["metadata"] |= more
    site.create(given)


def down_and_up(site):
    scale(site, 1)
    site.lose("x-gpu-1")
    scale(site, 2)
    return 1


def up_before_a_new_server(site):
    scale(site, 4)
    site.restart()
    return 2


def up_while_it_opts_out(site):
    site.run(120, every=60)
    site.lose("x-gpu-0")
    scale(site, 4, annotations=OUT)
    scale(site, 4)
    return 1


@pytest.mark.parametrize("grow", [down_and_up, up_before_a_new_server, up_while_it_opts_out])
def test_pods_by_which_a_gang_grows_neither_go_first_nor_cost_it_its_cards(grow):
    site = Operators(2)
    scale(site, 2)
    site.submit(job("older", gpu=1))
    if grow is not up_before_a_new_server:
        site.submit(job("oldest", gpu=1, priority=1, spec={"preemptionPolicy": "Never"}))
    running = grow(site)
    site.run(5)
    assert not site.scheduler.queue.resuming
    site.run(2 * int(STALLED_AFTER_S), every=100)
    assert (cards_of(site, "x"), site.evicted) == ("a" * running, [])


def test_a_spare_member_does_not_start_during_its_gangs_eviction_unless_that_is_refused():
    site = Operators(3)
    site.create(pytorch_job("x", 3, CARD, elasticPolicy={"minReplicas": 2}))
    bound = site.view.gangs.get("default/x").bound
    del site.objects["x"]  # Its operator is slower than the eviction.
    with site.view.evicting(["default/x"]):
        for uid in bound:
            site.view.gangs.note_eviction("default/x", uid, GangEviction("", "", (uid,)))
        site.end(bound[-1])
        assert cards_of(site, "x") == "aa"
        site.view.stopping.pass_over(bound[0], site.view.now + 30)
    site.run(1)
    assert cards_of(site, "x") == "aaa"


ODD = {
    "a template whose spec is none": lambda each: replicated("w", 1, each | {"spec": None}),
    "too many pods": lambda each: replicated("w", 5000, each),
    "too many Jobs": lambda each: replicated("w", 1, each, replicas=5000),
    "endless Jobs of no pods": lambda each: replicated("w", 0, each, replicas=2**31),
}


@pytest.mark.parametrize("later", ODD.values(), ids=list(ODD))
def test_an_odd_object_holds_no_room_and_stops_nothing(later):
    site, each = Operators(4), template(gang_labels("g", 2), gpu=1)
    site.objects["x"] = job_set("x", first := replicated("d", 2, each))
    site.apply(job_set("x", first, later(each), in_order=True))
    site.submit(singles("other", 2, gpu=1))
    assert (cards_of(site, "x"), site.nodes_of("other"), site.view.unbound) == ("aa", "aa", {})


@pytest.mark.parametrize(
    ("spec", "status", "size"),
    [({}, {}, 2), ({"subGroups": "a"}, {}, None), ({}, {"conditions": 1}, None)],
)
def test_a_misshapen_pod_group_counts_as_missing_and_does_not_end_the_watch(spec, status, size):
    given = pod_group("scheduling.volcano.sh/v1beta1", "g", {"minMember": 2} | spec, status=status)
    group = read_group(msgspec.convert(given, PodGroupObject))
    assert (group and group.size) == size


def marked(size, **more):
    return template(gang_labels("x", size), **more)


BEYOND_THE_LEAST = {
    "Ray": ray_cluster("x", 4, marked(5, gpu=1), marked(5), least=2, autoscaling=True),
    "PyTorch": pytorch_job("x", 4, marked(4, gpu=1), elasticPolicy={"minReplicas": 2}),
}


@pytest.mark.parametrize(("cards", "running"), [(3, 0), (4, 4)])
@pytest.mark.parametrize("given", BEYOND_THE_LEAST.values(), ids=list(BEYOND_THE_LEAST))
def test_a_marker_may_ask_for_more_than_an_elastic_jobs_least(given, cards, running):
    site = Operators(cards)
    site.create(given)
    assert len(cards_of(site, "x")) == running


def test_a_marker_on_one_role_may_span_other_pods_too():
    site = Operators(4)
    site.create(job_set("x", replicated("w", 2, marked(3, gpu=1)), replicated("log", 1, CPU)))
    assert cards_of(site, "x") == ""
    site.submit(job("chief", gpu=1, labels=gang_labels("x", 3)))
    assert (cards_of(site, "x"), site.nodes_of("chief")) == ("aa", "a")


def test_a_role_without_the_marker_stays_out_of_the_gang_that_has_its_objects_name():
    site, notes = Operators(4, zones="z"), {"kai.scheduler/topology-preferred-placement": ZONE}
    roles = replicated("w", 2, marked(2, gpu=1)), replicated("log", 1, CPU)
    site.create(job_set("x", *roles, annotations=notes))
    assert cards_of(site, "x") == "aa"


def test_a_worker_that_kept_its_room_starts_as_soon_as_the_others_have_theirs_again():
    site = Operators(2, 2)
    site.unready = True
    site.create(leader_worker_set("x", 1, 4, CARD, ready=True))
    site.submit(job("urgent", priority=9, gpu=2))
    site.unready = False
    site.run(2)
    assert cards_of(site, "x") == site.held() == site.node_of("x-0")
    site.end("urgent")
    site.run(2)
    assert cards_of(site, "x") == "aabb"


def test_jobs_that_fit_one_by_one_are_said_to_need_a_zone_each():
    site = Operators(4, zones="z")
    site.create(job_set("x", replicated("w", 2, CARD, replicas=2), exclusive=True))
    report = QueueReport(site.view, site.scheduler, site.view.now)
    turn = report.turn(next(iter(site.view.pods.values())), list(report.items()))
    assert turn.domain == (
        f"2 sets of its members each need one {ZONE} to themselves, and too few have room for all"
        " of them at once; free or add another"
    )
