"""Gangs from what the operators write, with and without the user's own markers."""

import pytest

from consumers.explain.queue import QueueReport
from consumers.placement.trial import MOST_FITS, place
from consumers.state.expected import EXPECTED_FOR_S
from consumers.state.gathering import OWNER_SHOWN_WITHIN_S
from pipeline.gangs import JOB_PODS_ANNOTATION, read_said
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
from tests.support.site import ZONE, Site, apart_from, job, singles

CARD, CPU = template(gpu=1), template()
VOLCANO = {"scheduling.k8s.io/group-name": "{group}"}


def pod_group(api, name, spec, owned=False, status=None):
    owners = [{"kind": "Any", "name": name, "uid": name}] if owned else []
    metadata = {"name": name, "namespace": "default", "ownerReferences": owners}
    return {"apiVersion": api, "kind": "PodGroup", "metadata": metadata, "spec": spec, "status": status or {}}  # fmt: skip


def cards_of(site, app):
    pods = (pod for pod in site.view.pods.values() if pod.labels["app"] == app)
    return "".join(sorted(pod.node for pod in pods if not pod.terminating))


def queue(site):
    items = QueueReport(site.view, site.scheduler, site.view.now).items()
    listed = [item for _, item in items]
    assert all(item.reason for item in listed)
    return {item.name: (item.state, item.pods) for item in listed}


GROUPS_OF_FOUR = {
    "a JobSet": lambda n: job_set(n, replicated("w", 2, CARD, replicas=2)),
    "a JobSet in order": lambda n: job_set(n, replicated("d", 1, CARD), replicated("w", 3, CARD), in_order=True),
    "a JobSet whose driver has no GPU": lambda n: job_set(n, replicated("d", 1, CPU), replicated("w", 4, CARD), in_order=True),
    "a launcher that waits for its workers": lambda n: job_set(n, replicated("w", 4, CARD), replicated("l", 1, CPU, after={"w": "Ready"})),
    "a JobSet in order with two labels": lambda n: job_set(n, replicated("d", 1, t := template(gang_labels(n, 4), gpu=1)), replicated("w", 3, t), in_order=True),
    "an exclusive JobSet": lambda n: job_set(n, replicated("w", 4, CARD), exclusive=True),
    "a LeaderWorkerSet": lambda n: leader_worker_set(n, 1, 4, CARD),
    "a leader that comes first": lambda n: leader_worker_set(n, 1, 4, CARD, ready=True),
    "such a leader without a GPU": lambda n: leader_worker_set(n, 1, 5, CARD, CPU, ready=True),
    "an exclusive LeaderWorkerSet": lambda n: leader_worker_set(n, 1, 4, CARD, exclusive=True),
    "a Ray cluster": lambda n: ray_cluster(n, 4, CARD),
    "a PyTorchJob": lambda n: pytorch_job(n, 3, CARD),
}  # fmt: skip


@pytest.mark.parametrize("gate_over", [0, 1])
@pytest.mark.parametrize("make", GROUPS_OF_FOUR.values(), ids=list(GROUPS_OF_FOUR))
def test_with_room_for_one_and_a_half_one_runs_whole_through_a_preemption(make, gate_over):
    site = Operators(4, 2, zones="xy", gate_over=gate_over)
    site.create(make("one"), make("two"))
    assert (len(cards_of(site, "one")), cards_of(site, "two"), site.held()) == (4, "", "")
    assert [pods for state, pods in queue(site).values() if state == "waiting"] == [4]

    site.submit(job("urgent", priority=9, gpu=4))
    site.run(5)
    assert site.nodes_of("urgent") == "a"
    assert (cards_of(site, "one"), cards_of(site, "two"), site.held()) == ("", "", "")
    assert not any("head" in uid for uid in site.evicted)

    site.end("urgent")
    site.run(5)
    assert sorted(len(cards_of(site, name)) for name in ("one", "two")) == [0, 4]
    site.remove("one")
    site.run(5)
    assert len(cards_of(site, "two")) == 4
    site.remove("two")
    view = site.view
    assert not any((view.unbound, view.gangs.members, view.heads, list(view.ledger)))


@pytest.mark.parametrize("ready", [False, True])
@pytest.mark.parametrize("labels", [{}, gang_labels("two", 4)], ids=["plain", "two labels"])
def test_each_group_of_a_leader_worker_set_is_a_gang(labels, ready):
    site = Operators(4, 4, 2)
    site.create(leader_worker_set("two", 6, 4, template(labels, gpu=1), ready=ready))
    bound = {name: len(site.view.gangs.get(name).bound) for name in site.view.gangs.members}
    assert bound == {f"default/two-{n}": 4 * (n < 2) for n in range(6)}


def test_the_pod_group_of_a_leader_that_comes_first_stands_for_its_whole_group():
    site = Operators(4, 2)
    for name in ("x-0", "x-1"):
        site.apply(pod_group("scheduling.volcano.sh/v1beta1", name, {"minMember": 1}, owned=True))
    site.create(leader_worker_set("x", 2, 4, template(annotations=VOLCANO, gpu=1), ready=True))
    assert (len(cards_of(site, "x")), site.node_of("x-1")) == (4, "")


def slow_leader():
    site = Operators(4)
    site.unready = True
    site.create(leader_worker_set("x", 1, 4, CARD, ready=True))
    site.submit(singles("small", 1, gpu=1))
    return site


def test_the_workers_room_is_held_while_their_leader_gets_ready_also_by_the_next_server():
    site = slow_leader()
    site.run(600, every=60)
    assert (site.held(), queue(site)["x-0"]) == ("aaa", ("placing", 3))
    site.scheduler.stand_by()
    site.scheduler.take_over()
    site.run(1)
    site.unready = False
    site.run(2)
    assert (cards_of(site, "x"), site.nodes_of("small"), site.held()) == ("aaaa", "", "")


def test_room_is_not_held_for_ever_for_a_leader_that_is_never_ready():
    site = slow_leader()
    site.run(int(EXPECTED_FOR_S) + 100, every=100)
    assert (site.held(), site.nodes_of("small")) == ("", "a")


def test_workers_that_have_ended_are_not_expected_again():
    site = Operators(4)
    site.create(job_set("x", replicated("d", 1, CARD), replicated("w", 2, CARD), in_order=True))
    site.succeed("x-w-0-0", "x-w-0-1")
    assert (cards_of(site, "x"), site.held()) == ("a", "")


def test_a_leader_evicts_for_its_whole_group_or_not_at_all():
    site = Operators(4)
    site.submit(singles("low", 3, gpu=1), job("high", priority=9, gpu=1))
    site.create(leader_worker_set("x", 1, 4, template(priority=5, gpu=1), ready=True))
    assert site.evicted == []
    site.end("high")
    site.run(70)
    assert (len(site.evicted), cards_of(site, "x")) == (3, "aaaa")


@pytest.mark.parametrize("labels", [{}, gang_labels("ex", 3)], ids=["plain", "two labels"])
def test_an_exclusive_group_takes_a_zone_with_room_for_all_of_it(labels):
    site = Operators(4, 4, 4, zones="xyz")
    site.submit(singles("busy", 2, gpu=1))
    site.create(job_set("ex", replicated("w", 3, template(labels, gpu=1)), exclusive=True))
    assert (site.nodes_of("busy"), cards_of(site, "ex")) == ("aa", "bbb")


@pytest.mark.parametrize(("jobs", "nodes"), [(6, "aabbccddeeff"), (7, "")])
def test_the_jobs_of_an_exclusive_job_set_each_get_a_zone_or_none_starts(jobs, nodes):
    site = Operators(4, 4, 4, 4, 4, 4, zones="uvwxyz")
    site.create(job_set("ex", replicated("w", 2, CARD, replicas=jobs), exclusive=True))
    assert cards_of(site, "ex") == nodes


def look_back(site, gang):
    """As the controller does, for the pods that the watch no longer shows."""
    found = [site.view.gangs.ended_in(gang, read_said(pod)) for pod in site.succeeded.values()]
    tasks = [each.task for each in found if each]
    site.view.succeeded_seen(gang, {task: tasks.count(task) for task in tasks})
    site.run(2)


@pytest.mark.parametrize("labels", [{}, gang_labels("two", 3)], ids=["plain", "two labels"])
def test_a_lost_pod_is_replaced_after_another_job_of_the_set_has_succeeded(labels):
    site, each = Operators(4), template(labels, gpu=1)
    site.create(job_set("two", replicated("short", 1, each), replicated("long", 2, each)))
    site.succeed("two-short-0-0")
    site.lose("two-long-0-0")
    look_back(site, "default/two")
    assert cards_of(site, "two") == "aa"


def test_a_train_jobs_initializer_is_no_member_of_its_workers_gang():
    site, label = Operators(4), {"scheduling.x-k8s.io/pod-group": "x"}
    site.apply(pod_group("scheduling.x-k8s.io/v1alpha1", "x", {"minMember": 3}, owned=True))
    workers = replicated("node", 2, template(label, gpu=1), after={"data": "Complete"})
    site.create(job_set("x", replicated("data", 1, template(label)), workers))
    site.succeed("x-data-0-0")
    site.run(2)
    assert cards_of(site, "x") == "aa"


def test_stages_that_follow_each_other_need_not_fit_together():
    site = Operators(3)
    site.create(job_set("x", replicated("a", 2, CARD), replicated("b", 3, CARD, after={"a": "Complete"})))  # fmt: skip
    assert (cards_of(site, "x"), site.held()) == ("aa", "")
    site.succeed("x-a-0-0", "x-a-0-1")
    site.run(2)
    assert cards_of(site, "x") == "aaa"


def test_a_ray_cluster_that_was_scaled_down_does_not_wait_for_its_old_size():
    site, label = Operators(4), {"scheduling.x-k8s.io/pod-group": "x"}
    site.apply(pod_group("scheduling.x-k8s.io/v1alpha1", "x", {"minMember": 3}, owned=True))
    site.create(ray_cluster("x", 2, template(label, gpu=1), template(label)))
    site.create(ray_cluster("x", 1, template(label, gpu=1), template(label)))
    site.lose("x-gpu-0", "x-gpu-1")
    site.run(2)
    assert cards_of(site, "x") == "a"


OUT = {"gpubus.io/gang": "false"}
ON_THREE_CARDS = {
    "autoscaling Ray needs its minimum": (ray_cluster("x", 5, CARD, least=2, autoscaling=True), 3),
    "and not less": (ray_cluster("x", 5, CARD, least=4, autoscaling=True), 0),
    "Ray without a minimum": (ray_cluster("x", 5, CARD, autoscaling=True), 3),
    "a head that fits nowhere": (ray_cluster("x", 2, CARD, CPU | {"spec": CPU["spec"] | {"nodeSelector": {"no": "where"}}}), 0),
    "elastic PyTorch": (pytorch_job("x", 5, CARD, elasticPolicy={"minReplicas": 2}), 3),
    "Kubeflow's minAvailable": (pytorch_job("x", 5, CARD, runPolicy={"schedulingPolicy": {"minAvailable": 3}}), 3),
    "a work queue": (job_set("x", replicated("w", 5, CARD, completions=50)), 3),
    "an object that opts out": (job_set("x", replicated("w", 5, CARD), annotations=OUT), 3),
    "a template that opts out": (pytorch_job("x", 5, template(OUT, gpu=1)), 3),
    "a smaller marker wins": (job_set("x", replicated("w", 5, template(gang_labels("g", 2), gpu=1))), 3),
    "and so does a larger one": (job_set("x", replicated("w", 2, template(gang_labels("g", 3), gpu=1))), 0),
    "a marker for all groups": (leader_worker_set("x", 2, 2, template(gang_labels("g", 4), gpu=1)), 0),
    "more pods than a gang may have": (ray_cluster("x", 901, CARD), 3),
}  # fmt: skip


@pytest.mark.parametrize(("given", "started"), ON_THREE_CARDS.values(), ids=list(ON_THREE_CARDS))
def test_only_what_is_all_or_nothing_waits(given, started):
    site = Operators(3)
    site.create(given, seconds=1)
    assert len(cards_of(site, "x")) == started


@pytest.mark.parametrize("comes", [True, False])
def test_pods_that_are_shown_before_their_owner_wait_a_little_for_it(comes):
    site, given = Operators(3), pytorch_job("x", 3, CARD)
    site.view.watched_kinds.add("PyTorchJob/kubeflow.org/v1")
    site.objects["x"] = given
    site.run(5)
    assert cards_of(site, "x") == ""
    site.apply(*[given] * comes)
    site.run(int(OWNER_SHOWN_WITHIN_S))
    assert cards_of(site, "x") == ("" if comes else "aaa")


def of_job(name, pods, labels=None, annotations=None, size=None, **options):
    """A Job's pods, as the webhook passes them on."""
    notes = {JOB_PODS_ANNOTATION: str(size or pods)} | (annotations or {})
    made = singles(name, pods, annotations=notes, **options or {"gpu": 1})
    for each in made:
        each["metadata"]["labels"] |= labels or {}
        each["metadata"]["ownerReferences"] = [{"kind": "Job", "name": name, "uid": name, "controller": True}]  # fmt: skip
    return made


def test_two_runs_of_one_template_are_two_gangs():
    site = Site(4)
    site.submit(*(of_job(name, 3, gang_labels("nightly", 3)) for name in ("mon", "tue")))
    assert (site.nodes_of("mon"), site.nodes_of("tue")) == ("aaa", "")
    assert queue(site) == {"nightly@tue": ("waiting", 3)}
    site.end("mon0", "mon1", "mon2")
    assert site.nodes_of("tue") == "aaa"


@pytest.mark.parametrize("size", [2, 4])
def test_a_gang_may_still_span_two_jobs(size):
    site = Site(4)
    site.submit(of_job("w", 3, gang_labels("g", size)), of_job("chief", 1, gang_labels("g", size)))
    assert site.nodes_of("w") + site.nodes_of("chief") == "aaaa"


SAID_BY_A_JOB = {
    "nothing": ({}, {}, "aa"),
    "KAI's size": ({}, {"kai.scheduler/batch-min-member": "3"}, ""),
    "Volcano's size": ({}, {"scheduling.volcano.sh/group-min-member": "3"}, ""),
    "a size that fits": ({}, {"kai.scheduler/batch-min-member": "2"}, "aa"),
}


@pytest.mark.parametrize(("labels", "notes", "nodes"), SAID_BY_A_JOB.values(), ids=list(SAID_BY_A_JOB))  # fmt: skip
def test_a_plain_job_is_a_gang_only_if_it_says_so(labels, notes, nodes):
    site = Site(2)
    site.submit(of_job("x", 3, labels, notes))
    assert site.nodes_of("x") == nodes


def test_a_job_that_kueue_has_admitted_in_part_starts_with_that_part():
    site = Site(6)
    site.submit(of_job("x", 6, gang_labels("g", 20), {"kueue.x-k8s.io/job-min-parallelism": "5"}))
    assert site.nodes_of("x") == "aaaaaa"


@pytest.mark.parametrize(("policy", "nodes"), [({"gang": {"minCount": 3}}, ""), ({"gang": {"minCount": 2}}, "aa"), ({"basic": {}}, "aa")])  # fmt: skip
def test_kubernetes_own_pod_group(policy, nodes):
    site = Site(2)
    site.apply(pod_group("scheduling.k8s.io/v1beta1", "g", {"schedulingPolicy": policy}))
    site.submit(singles("x", 3, gpu=1, spec={"schedulingGroup": {"podGroupName": "g"}}))
    assert site.nodes_of("x") == nodes


def in_subgroup(name, pods):
    return of_job(name, pods, {"kai.scheduler/subgroup-name": name}, {"pod-group-name": "g"})


def test_kai_subgroups_are_summed_and_each_gets_its_rack_within_one_zone():
    site = Site(2, 2, 2, 2, zones="xyzz")
    rack = {"topologyConstraint": {"requiredTopologyLevel": "kubernetes.io/hostname"}}
    subgroups = [{"name": name, "minMember": 2} | rack for name in ("prefill", "decode")]
    spec = {"minSubGroup": 2, "subGroups": subgroups, "topologyConstraint": {"requiredTopologyLevel": ZONE}}  # fmt: skip
    site.apply(pod_group("scheduling.run.ai/v2alpha2", "g", spec))
    site.submit(in_subgroup("prefill", 2))
    assert site.nodes_of("prefill") == ""
    site.submit(in_subgroup("decode", 2))
    assert {site.nodes_of("prefill"), site.nodes_of("decode")} == {"cc", "dd"}


IN_A_ZONE = {"kueue.x-k8s.io/podset-required-topology": ZONE}


@pytest.mark.parametrize("request_", [{"gpu": 1}, {"mem": 16000}], ids=["cards", "shares"])
@pytest.mark.parametrize(("shared", "starts"), [({}, True), ({"kueue.x-k8s.io/podset-group-name": "s"}, False)])  # fmt: skip
def test_each_role_of_a_kueue_pod_group_gets_a_zone_unless_they_ask_to_share_one(shared, starts, request_):  # fmt: skip
    site, label = Site(*[2] * 6, zones="uvwxyz"), {"kueue.x-k8s.io/pod-group-name": "g"}
    notes = IN_A_ZONE | shared | {"kueue.x-k8s.io/pod-group-total-count": "12"}
    roles = [f"r{number}-" for number in range(6)]
    site.submit(*(of_job(r, 2, label, notes | {"kueue.x-k8s.io/role-hash": r}, **request_) for r in roles))  # fmt: skip
    assert sorted(map(site.nodes_of, roles)) == [node * 2 * starts for node in "abcdef"]


def test_kueue_means_each_role_of_a_job_set_and_kai_all_of_them():
    for notes, own, nodes in (({}, IN_A_ZONE, "aabb"), ({"kai.scheduler/topology-required-placement": ZONE}, {}, "")):  # fmt: skip
        site, each = Operators(2, 2, zones="xy"), template(annotations=own, gpu=1)
        site.create(job_set("x", replicated("a", 2, each), replicated("b", 2, each), annotations=notes))  # fmt: skip
        assert cards_of(site, "x") == nodes


@pytest.mark.parametrize(("notes", "nodes"), [(IN_A_ZONE, "ccc"), ({"kueue.x-k8s.io/podset-preferred-topology": ZONE}, "ccc")])  # fmt: skip
def test_a_job_without_a_gang_marker_keeps_to_one_zone(notes, nodes):
    site = Site(2, 2, 4, zones="xyz")
    site.submit(of_job("x", 3, annotations=notes))
    assert site.nodes_of("x") == nodes


@pytest.mark.parametrize(("status", "nodes"), [({}, ""), ({"conditions": [{"type": "Unschedulable"}]}, "aa")])  # fmt: skip
def test_workers_do_not_wait_for_a_head_that_a_live_volcano_keeps(status, nodes):
    site, notes = Site(2), {"scheduling.k8s.io/group-name": "g"}
    site.apply(pod_group("scheduling.volcano.sh/v1beta1", "g", {"minMember": 3}, status=status))
    elsewhere = {"schedulerName": "volcano", "nodeSelector": {"no": "where"}}
    site.submit(job("head", annotations=notes, spec=elsewhere), singles("w", 2, gpu=1, annotations=notes))  # fmt: skip
    assert site.nodes_of("w") == nodes


def test_a_gang_that_can_never_be_arranged_costs_one_search_and_not_one_for_each_choice_of_zones():
    site = Site(*[4] * 6, zones="uvwxyz")
    notes = IN_A_ZONE | {"kueue.x-k8s.io/pod-group-total-count": "8"}
    label, repelling = {"kueue.x-k8s.io/pod-group-name": "g"}, apart_from("last")
    for role in ("a", "b", "c", "last"):
        asked = {"gpu": 1} | ({"spec": repelling} if role == "last" else {})
        site.apply(*of_job(role, 2, label, notes | {"kueue.x-k8s.io/role-hash": role}, **asked))
    site.scheduler.step(site.view.now)
    evaluation, queue = site.scheduler.evaluation, site.scheduler.queue
    pods, before = queue.jobs["default/g"].pods, evaluation.fits
    assert not any(place(evaluation, pods, r) for r in queue.domains.narrowed(pods, queue.reach))
    assert evaluation.fits - before < MOST_FITS
