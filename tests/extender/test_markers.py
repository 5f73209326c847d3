"""Other schedulers' markers are honoured or warned of. docs/markers.md has the rule."""

import msgspec
import pytest
import yaml

from consumers.controllers.marker_events import MarkerEvents
from consumers.state.pods import summarize
from gpubus.inputs.workloads import load_manifests
from pipeline.cordon import JOB_DEADLINE_ANNOTATION
from pipeline.gangs import JOB_PODS_ANNOTATION
from pipeline.kube.client import ApiError
from pipeline.pod_groups import PodGroup
from pipeline.routing import review
from pipeline.routing.markers import IGNORED_ANNOTATION
from pipeline.teams import Keep, payer_of
from tests.extender.test_people import CONTROLLER, OPERATOR, owned, serving
from tests.support import workloads as w
from tests.support.manifests import decoded, gang_labels, pod
from tests.support.teams import Org

UNKNOWN = {"volcano.sh/never-heard-of": "1"}
IN_GROUP = {"scheduling.k8s.io/group-name": "g"}
KUEUE, SLICES = {"kueue.x-k8s.io/queue-name": "a"}, {"kueue.x-k8s.io/podset-slice-size": "2"}
ADMITTED = {"kueue.x-k8s.io/podset": "main"}
MARK = "volcano.sh/preemptable"


@pytest.fixture
async def hook():
    async with serving() as made:
        yield made


def marked(labels=None, annotations=None, **spec):
    return owned(pod(gpu=1, annotations=annotations, spec=spec), **labels or {})


@pytest.mark.parametrize(
    "domain",
    ["volcano.sh", "scheduling.volcano.sh", "kai.scheduler", "run.ai", "runai", "kueue.x-k8s.io", "yunikorn.apache.org",
     "scheduling.x-k8s.io", "pod-group.scheduling.sigs.k8s.io", "gang.scheduling.koordinator.sh", "grove.io", "hami.io", "scheduling.k8s.io"],
)  # fmt: skip
async def test_an_unknown_key_of_a_scheduler_is_warned_of_once_wherever_it_is(hook, domain):
    asked = {f"{domain}/never-heard-of": "1"}
    for account, path, manifest in (
        ("ann", "", marked(labels=asked)),
        ("ann", "", marked(annotations=asked)),
        ("ann", "/workloads", w.batch_job(marked(), labels=asked)),
        ("ann", "/workloads", w.batch_job(marked(annotations=asked), annotations=asked)),
        ("ann", "/workloads", w.pod_group(annotations=asked)),
        (CONTROLLER, "", owned(marked(), await hook.apply("ann", w.batch_job(marked(), annotations=asked)))),
    ):  # fmt: skip
        await hook.admit(account, manifest, path)
        assert [f"{domain}/never-heard-of" in each for each in hook.warnings] == [True]


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (marked({"priorityClassName": "train"}), "by their own spec.priorityClassName"),
        (marked({"applicationId": "a", "queue": "root.a"}), "only YuniKorn acts on queue"),
        (marked(None, {"yunikorn.apache.org/task-groups": "[]"}), "to start pods together"),
        (marked({"grove.io/podgang": "a"}), "to start pods together"),
        (marked(None, {"scheduling.volcano.sh/queue-name": "a"}), "does not enforce Volcano's queues"),
        (marked(KUEUE), "does not enforce Kueue's queues"),
        (marked(ADMITTED, SLICES), "podset-slice-size has no effect"),
        (marked(None, {"volcano.sh/network-topology-mode": "hard"}), "in one rack"),
        (marked({MARK: "no"}), 'neither "true" nor "false"'),
        (marked({"kai.scheduler/preemptibility": "never"}), "neither preemptible nor"),
        (marked(None, {"kai.scheduler/preemptibility": "non-preemptible"}), "write it as a label"),
        (marked(workloadRef={"name": "a"}), "spec.workloadRef has no effect"),
        (pod(gpu=1, **{"koordinator.sh/rdma": 1}), "koordinator.sh/rdma has no effect"),
        (marked({f"volcano.sh/k{n}": "" for n in range(1000)}), "k3 and 252 more have no effect"),
    ],
)  # fmt: skip
def test_a_warning_says_what_to_do_and_stays_on_the_pod(manifest, words):
    found = review(manifest)
    (warning,) = found.warnings
    assert words in warning
    assert found.pod["metadata"]["annotations"][IGNORED_ANNOTATION] == warning
    assert review(found.pod).patch == ()


@pytest.mark.parametrize(
    "manifest",
    [
        marked({"queue": "emails", "notvolcano.sh/a": "", "example.com/volcano.sh": ""}),
        marked(KUEUE | ADMITTED | {"kueue.x-k8s.io/priority-class": "a"}, {"kueue.x-k8s.io/workload": "a"}),
        marked({"volcano.sh/queue-name": "default", "volcano.sh/job-name": "a", "volcano.sh/task-spec": "t"},
               IN_GROUP | {"volcano.sh/job-version": "0", "volcano.sh/template-uid": "a", MARK: "false"}),
        marked({"priorityClassName": "a", "kai.scheduler/queue": "a"}, priorityClassName="a"),
        marked({"grove.io/podgang": "a", "grove.io/podclique": "a"}, {"pod-group-name": "a"}),
        marked(gang_labels("a", 2), {IGNORED_ANNOTATION: "copied from another pod"}),
    ],
)  # fmt: skip
def test_what_is_honoured_or_only_bookkeeping_is_not_warned_of(manifest):
    found = review(manifest)
    assert found.warnings == ()
    assert IGNORED_ANNOTATION not in found.pod["metadata"]["annotations"]


def test_a_pod_that_another_scheduler_places_is_not_warned_of():
    for manifest in (pod(annotations=UNKNOWN), marked({"gpubus.io/webhook": "ignore"}, UNKNOWN)):
        assert review(manifest).warnings == ()


KINDS = [
    lambda t: w.job_set(pod(), t, t),
    lambda t: w.leader_worker_set(t, t),
    lambda t: w.ray_cluster(pod(), t),
    lambda t: w.mpi_job(pod(), t),
]


@pytest.mark.parametrize("kind", KINDS)
async def test_an_operators_pods_are_foreseen(hook, kind):
    await hook.apply("ann", kind(pod(gpu=1)))
    assert hook.warnings == []
    await hook.apply("ann", kind(pod(gpu=1, annotations=UNKNOWN)))
    assert hook.warnings == ["in its pods, volcano.sh/never-heard-of has no effect under gpubus"]
    await hook.apply("ann", kind(pod(mem=1, percent=1)))
    assert [each.startswith("gpubus will reject its pods") for each in hook.warnings] == [True]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", [{}, {"spec": {"containers": 1}}, {"metadata": 1}, 7])
async def test_a_misshapen_template_does_not_cost_a_workload_its_creator(hook, kind, template):
    made = await hook.apply("ann", kind(template))
    assert list(made["metadata"]["annotations"].values()) == ["ann"]


@pytest.mark.parametrize(
    ("made", "words"),
    [
        (w.batch_job(marked(), labels=gang_labels("a", 2)), "write such keys in its pod template"),
        (w.train_job(marked(), labels=UNKNOWN), "never-heard-of"),
        (w.volcano_job(marked(), networkTopology={"mode": "hard"}), "networkTopology has no effect"),
        (w.mpi_job(pod(), marked(), priorityClass="high"), "priorityClassName has no effect"),
        (w.pod_group(subGroupPolicy=[{"name": "a"}]), "subGroupPolicy has no effect"),
        (w.pod_group(w.KAI, neverHeardOf=1, queue="a"), "the PodGroup's neverHeardOf has no effect"),
        (w.pod_group(queue="a", minResources={"nvidia.com/gpu": "2"}), "only Volcano acts on the PodGroup's queue"),
    ],
)  # fmt: skip
async def test_what_a_workload_or_a_pod_group_asks_itself_is_warned_of(hook, made, words):
    await hook.apply("ann", made)
    assert words in hook.warnings[0]


async def test_a_pod_group_without_gpus_or_wishes_is_not_warned_of(hook):
    for spec in ({"queue": "default"}, {"queue": "a", "minResources": {"cpu": "1"}}):
        assert await hook.apply("ann", w.pod_group(**spec)) == w.pod_group(**spec)
        assert hook.warnings == []


async def test_a_pod_groups_priority_is_warned_of_only_where_the_pods_differs(hook):
    await hook.apply(OPERATOR, w.pod_group(priorityClassName="high"))
    for own, count in (("high", 0), ("low", 1)):
        await hook.admit(OPERATOR, marked(None, IN_GROUP, priorityClassName=own))
        assert sum("the PodGroup's priorityClassName" in each for each in hook.warnings) == count


@pytest.mark.parametrize(("own", "want"), [({}, Keep.YES), ({MARK: "true"}, Keep.NO)])
@pytest.mark.parametrize("part", ["labels", "annotations"])
async def test_volcanos_mark_on_an_owner_holds_unless_the_pod_has_its_own(hook, part, own, want):
    job = await hook.apply("ann", w.batch_job(marked(), **{part: {MARK: "F"}}))
    made = await hook.admit(CONTROLLER, owned(marked(), job, **own))
    assert payer_of(decoded(made)).keep is want


def test_volcanos_mark_on_a_pod_group_holds_for_pods_that_came_before_it():
    view = Org(1).view
    member = view.pod_seen(decoded(marked(None, IN_GROUP)), now=0)
    for notes, want in (({}, Keep.NO), ({MARK: "false"}, Keep.YES)):
        group = msgspec.convert(w.pod_group(annotations=notes), PodGroup)
        view.group_seen("scheduling.volcano.sh", group.key, group)
        assert view.pods[member.uid].payer.keep is want


def test_plan_warns_of_a_workloads_and_its_pod_groups_markers(tmp_path):
    job = w.batch_job(marked(None, IN_GROUP), annotations=UNKNOWN)
    objects = [marked(None, UNKNOWN), job, w.pod_group(networkTopology={"mode": "hard"})]
    (tmp_path / "m.yaml").write_text(yaml.safe_dump_all(objects))
    told = dict(load_manifests([tmp_path / "m.yaml"], 10).warnings())
    assert told["default/p"] == []  # The server warns of a pod's own.
    assert [each.partition(" has no")[0] for each in told["default/job-0"]] == [
        *UNKNOWN,
        "the PodGroup's networkTopology",
    ]


def test_plan_sees_the_gang_that_a_jobs_own_marker_makes(tmp_path):
    job = w.batch_job(marked(), annotations={"kai.scheduler/batch-min-member": "2"})
    (tmp_path / "m.yaml").write_text(yaml.safe_dump(job))
    (made,) = load_manifests([tmp_path / "m.yaml"], 10).pods
    gang = summarize(decoded(made), "GiB").gang
    assert (gang.gang, gang.terms.size) == ("default/job", 2)


class Events(list):
    trouble = None

    async def call(self, _, __, event):
        if self.trouble:
            raise self.trouble
        self.append((event["involvedObject"]["name"], event["reason"]))


async def test_the_pods_of_one_workload_get_one_event_even_after_an_outage():
    notices = MarkerEvents(events := Events())

    def see(name, asked, job):
        made = owned(pod(name, gpu=1, annotations=asked), w.batch_job({}, job))
        notices.seen(decoded(review(made).pod))

    for name, asked in {"a0": UNKNOWN, "a1": UNKNOWN, "b0": SLICES, "c0": {}}.items():
        see(name, asked, name[0])
    for events.trouble in (ApiError("busy", 503), None, None):
        await notices.tell()
        see("a2", UNKNOWN, "a")
    assert events == [("a0", "MarkersIgnored"), ("b0", "GangSlicesIgnored")]


async def test_a_job_hands_down_its_size_its_deadline_and_the_gang_markers_that_its_pod_lacks(hook):
    size, rack = "kai.scheduler/batch-min-member", "kai.scheduler/topology-required-placement"
    job = w.batch_job(marked(), annotations={size: "2", rack: "rack"})
    job["spec"] |= {"parallelism": 3, "activeDeadlineSeconds": 60}
    own = marked(None, {rack: "block", JOB_PODS_ANNOTATION: "9"})
    made = await hook.admit(CONTROLLER, owned(own, await hook.apply("ann", job)))
    want = {size: "2", rack: "block", JOB_PODS_ANNOTATION: "3", JOB_DEADLINE_ANNOTATION: "60"}
    assert made["metadata"]["annotations"].items() >= want.items()
    assert hook.warnings == []
