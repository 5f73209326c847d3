"""Why a workload or a gang lacks pods. A public format: see docs/pending.md.

It is read with the user's own credentials, so the server needs no right to any workload.
"""

import contextlib
import re
from collections.abc import Awaitable, Callable, Container, Sequence
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import Struct, field

from consumers.api.timeline import Moment
from consumers.explain.answers import Answer
from gpubus.client.server import DeniedError
from gpubus.workloads.kinds import OPERATORS, kind_named
from pipeline.errors import GpubusError
from pipeline.gangs import read_said
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.failures import ignoring
from pipeline.kube.objects import Condition, KubeStruct, Metadata, Named, Owner, Pod
from pipeline.kube.selectors import LabelSelector, NodeRules, rules_text
from pipeline.kube.templates import pod_of
from pipeline.kube.watch import list_of, namespace_labels
from pipeline.kube.webhooks import read_registration
from pipeline.routing import review

_EXPLAINED = 3
"""The most pods to explain. Of several that ask for the same, only one is."""
_FAILED_CREATE = re.compile("Failed(To)?Create|CreationFailed")
_FOLLOWER = re.compile("follower pod|expected, transient error")
"""JobSet's webhook refuses a Job's other pods with these words until the first is placed."""
_TO_THE_SECOND = len("2027-03-04T08:00:00")
_REVISION = "controller-revision-hash"
_PREAMBLE = re.compile(
    r"^(Error creating: |create Pod \S+ in StatefulSet \S+ failed error: )", re.IGNORECASE
)

Ask = Callable[[str], Awaitable[Answer]]
"""The server's answer for a pod's `namespace/name`."""


class WorkloadAnswer(Struct, kw_only=True):
    workload: str
    state: str
    """`rejected`, `suspended`, `waiting`, `creating`, `ended`, `placed` or `gone`."""
    summary: str
    wanted: int
    created: int
    bound: int
    cause: str | None = None
    """Why pods are not created."""
    remedy: str | None = None
    items: list[Answer] = []
    """One pod of each kind that has not started."""
    notes: list[str] = []
    """What its kind of controller will or will not do about it."""
    timeline: list[Moment] | None = None
    """Its past, oldest first. None if the server cannot read that now."""


class _Template(KubeStruct):
    spec: NodeRules = field(default_factory=NodeRules)


class _Rolling(KubeStruct):
    partition: int = 0


class _Strategy(KubeStruct):
    type: str = ""
    rolling_update: _Rolling = field(default_factory=_Rolling)


class _Spec(KubeStruct):
    selector: LabelSelector = field(default_factory=LabelSelector)
    replicas: int = 1
    parallelism: int | None = None
    completions: int | None = None
    suspend: bool = False
    template: _Template = field(default_factory=_Template)
    pod_management_policy: str = ""
    update_strategy: _Strategy = field(default_factory=_Strategy)


class _Status(KubeStruct):
    conditions: tuple[Condition, ...] = ()
    succeeded: int = 0
    desired_number_scheduled: int | None = None
    update_revision: str = ""
    observed_generation: int = 0


class _Workload(KubeStruct):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @property
    def wanted(self) -> int:
        spec, status = self.spec, self.status
        if status.desired_number_scheduled is not None:
            return status.desired_number_scheduled
        if spec.parallelism is None:
            return spec.replicas
        left = spec.parallelism if spec.completions is None else spec.completions - status.succeeded
        return max(0, min(spec.parallelism, left))

    def owns(self, pod: Pod) -> bool:
        return any(each.uid == self.metadata.uid for each in pod.metadata.owner_references or ())

    def condition(self, *types: str) -> Condition | None:
        holding = (each for each in self.status.conditions if each.status == "True")
        return next((each for each in holding if each.type in types), None)


class _Series(KubeStruct):
    last_observed_time: str | None = None


class _Event(KubeStruct):
    involved_object: Owner = field(default_factory=Owner)
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None
    event_time: str | None = None
    series: _Series | None = None

    @property
    def second(self) -> str:
        """When it last happened. The newer events API has fields of its own for that."""
        again = self.series and self.series.last_observed_time
        return (again or self.last_timestamp or self.event_time or "")[:_TO_THE_SECOND]


async def explain_workload(
    client: KubeClient, kind: str, namespace: str | None, name: str, ask: Ask
) -> WorkloadAnswer | None:
    """None if there is none of that name. With no namespace it is sought in all."""
    scope = f"/namespaces/{namespace}" if namespace else ""
    if kind == "gang":
        pods = await list_of(client, f"/api/v1{scope}/pods", Pod)
        marked = [
            p for p in pods if (said := read_said(p)) and said.marker and said.marker.name == name
        ]
        return await explain_gang(marked, name, ask)
    if kind == "cronjob":
        job = await _newest_job(client, scope, name)
        return await explain_workload(client, "job", job.namespace, job.name, ask) if job else None
    path = f"/apis/{'batch' if kind == 'job' else 'apps'}/v1{scope}/{kind}s"
    if not (found := await _list(client, path, kind, name)):
        return None
    only_home(kind, name, {msgspec.convert(each, Named).metadata.namespace for each in found})
    workload = msgspec.convert(found[0], _Workload)
    namespace, selector = workload.metadata.namespace, workload.spec.selector
    labels = {"labelSelector": ",".join(map("=".join, selector.match_labels.items()))}
    listed = await list_of(client, f"/api/v1/namespaces/{namespace}/pods", Pod, labels)
    pods = [pod for pod in listed if selector.matches(pod.metadata.labels or {})]
    if kind != "deployment":  # Workloads of different kinds often share their labels.
        pods = [pod for pod in pods if workload.owns(pod)]
    answer = await of_pods(kind, f"{namespace}/{name}", workload.wanted, pods, ask)
    if end := workload.condition("Complete", "Failed"):
        answer.state, answer.cause = "ended", end.message.removesuffix(".") or None
        answer.summary = f"Job {namespace}/{name} has ended ({end.type})."
    elif workload.spec.suspend:
        answer.state, answer.cause = "suspended", "it is suspended, so it creates no pods"
        answer.remedy = "have its queue admit it, or set spec.suspend to false"
    elif denial := await denial_of(client, found[0]):
        answer.state, answer.cause = "rejected", f"gpubus rejects its pods: {denial}"
        answer.remedy = "correct that in its pod template, and " + (
            "create the Job again" if kind == "job" else "apply it again"
        )
    elif refusal := await _refusal(client, workload, pods, answer.created):
        answer.state, answer.cause = "rejected", f"the API server rejects its pods: {refusal}"
        answer.remedy = refusal_remedy(refusal, namespace)
    elif kind == "daemonset" and workload.status.observed_generation and not workload.wanted:
        answer.cause = "no node both matches its selector and has only taints that it tolerates"
        if wanted := workload.spec.template.spec.node_selector:
            answer.cause += f"; it selects {','.join(map('='.join, wanted.items()))}"
        answer.remedy = "label a node, or correct its node selector, affinity or tolerations"
    _add_controller_rules(answer, kind, workload, pods)
    return answer


async def _list(client: KubeClient, path: str, kind: str, name: str) -> list[dict[str, Any]]:
    with ignoring(HTTPStatus.FORBIDDEN):
        named = {"fieldSelector": f"metadata.name={name}"}
        return await list_of(client, path, dict[str, Any], named)
    raise DeniedError(
        f"you may not list {kind}s there; check -n, name one of its pods, which `gpubus top pod` "
        f"lists, or see its past with `gpubus history --pod {kind}/{name}`. The role "
        "gpubus-workloads gives that right"
    )


async def _newest_job(client: KubeClient, scope: str, cronjob: str) -> Metadata | None:
    """Jobs name their owner, so no right to CronJobs is needed."""
    try:
        listed = await list_of(client, f"/apis/batch/v1{scope}/jobs", Named)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        raise GpubusError(
            f"you may not list Jobs, so the newest of cronjob {cronjob} is not known; "
            "name the Job, as job/NAME, or one of its pods"
        ) from error
    jobs = [
        each.metadata
        for each in listed
        for owner in each.metadata.owner_references or ()
        if (owner.kind, owner.name) == ("CronJob", cronjob)
    ]
    only_home("cronjob", cronjob, {job.namespace for job in jobs})
    return max(jobs, key=lambda job: (job.creation_timestamp or "", job.name), default=None)


def _add_controller_rules(
    answer: WorkloadAnswer, kind: str, workload: _Workload, pods: Sequence[Pod]
) -> None:
    """Unlike a Deployment, these controllers can leave a pod waiting after its cause has gone."""
    spec, revision = workload.spec, workload.status.update_revision
    live = [pod for pod in pods if not (pod.finished or pod.metadata.deletion_timestamp)]
    waiting = [pod for pod in live if not pod.spec.node_name]
    old = [p for p in waiting if revision and (p.metadata.labels or {}).get(_REVISION) != revision]
    owners = [
        f"{'deploy' if above == 'deployment' else above}/{owner.name}"
        for owner in workload.metadata.owner_references or ()
        if (above := kind_named(owner.kind)) in ("deployment", *OPERATORS)
    ]
    # Below a partition, a deleted pod comes back from the earlier template.
    if old and not (answer.cause or spec.update_strategy.rolling_update.partition):
        name = old[0].metadata.name
        answer.cause = (
            f"its pod {name} is from an earlier template, and is not replaced while it waits"
        )
        answer.remedy = f"run `kubectl delete pod {name} -n {workload.metadata.namespace}`"
        answer.items = [each for each in answer.items if each.pod not in {p.key for p in old}]
    elif owners:
        answer.notes.append(f"It belongs to {owners[0]}, so make any change there.")
    elif waiting and (
        kind in ("statefulset", "replicaset") or spec.update_strategy.type == "OnDelete"
    ):
        answer.notes.append("A changed template reaches a waiting pod only if you delete that pod.")
    unready = [pod.metadata.name for pod in pods if not pod.ready]
    if spec.pod_management_policy == "OrderedReady" and answer.created < answer.wanted and unready:
        text = f"It creates one pod at a time, and the next once {unready[0]} is Ready."
        answer.notes.insert(0, text)


def only_home(kind: str, name: str, homes: set[str]) -> str | None:
    """The one namespace that has a thing of this name, if any has."""
    if len(homes) > 1:
        where = ", ".join(sorted(homes))
        raise GpubusError(f"{where} each have a {kind} named {name}; choose with -n")
    return min(homes, default=None)


async def explain_gang(members: Sequence[Pod], name: str, ask: Ask) -> WorkloadAnswer | None:
    if not members:
        return None
    only_home("gang", name, {pod.metadata.namespace for pod in members})
    answer = await of_pods("gang", f"{members[0].metadata.namespace}/{name}", 0, members, ask)
    sizes = (each.queue.gang.size for each in answer.items if each.queue and each.queue.gang)
    answer.wanted = max((answer.created, *sizes))
    answer.summary = _summary("gang", answer)
    return answer


async def of_pods(
    kind: str, key: str, wanted: int, pods: Sequence[Pod], ask: Ask, *, one_owner: bool = False
) -> WorkloadAnswer:
    """With `one_owner`, pods that ask for the same are alike, whatever made them."""
    live = [pod for pod in pods if not (pod.finished or pod.metadata.deletion_timestamp)]
    bound = sum(bool(pod.spec.node_name) for pod in live)
    alike: dict[object, Pod] = {}
    for pod in sorted(live, key=lambda pod: (bool(pod.spec.node_name), pod.key)):
        if pod.status.phase == "Pending":
            asked = msgspec.json.encode([each.resources for each in pod.spec.containers])
            owner = "" if one_owner else pod.owner
            alike.setdefault((owner, asked, rules_text(pod), bool(pod.spec.node_name)), pod)
    answer = WorkloadAnswer(
        workload=key.replace("/", f"/{kind}/"),
        state="waiting" if bound < len(live) else "creating" if bound < wanted else "placed",
        summary="",
        wanted=wanted,
        created=len(live),
        bound=bound,
        items=[await ask(pod.key) for pod in list(alike.values())[:_EXPLAINED]],
    )
    answer.summary = _summary(kind, answer)
    return answer


def _summary(kind: str, answer: WorkloadAnswer) -> str:
    key, waiting = answer.workload.replace(f"/{kind}/", "/"), answer.created - answer.bound
    parts = [f"{answer.bound} placed", *([f"{waiting} waiting"] if waiting else [])]
    if (missing := answer.wanted - answer.created) > 0:
        parts.append(f"{missing} not created")
    return f"The {kind} {key} wants {answer.wanted} pod(s): {', '.join(parts)}."


async def denial_of(client: KubeClient, workload: dict[str, Any]) -> str | None:
    """The webhook's verdict on the template as it is now, if the user may read its settings."""
    try:
        pod = pod_of(workload)
    except (KeyError, TypeError, AttributeError):  # An operator's definition may let anything in.
        return None
    with contextlib.suppress(ApiError):
        routing = (await read_registration(client)).routing
        labels = await namespace_labels(client, pod["metadata"]["namespace"])
        found = review(pod, routing, namespace_labels=labels)
        return found.reason if found.outcome == "denied" else None
    return None


async def _refusal(
    client: KubeClient, workload: _Workload, pods: Sequence[Pod], created: int
) -> str | None:
    """What its controller was last told. Jobs and StatefulSets say so only in events."""
    if failure := workload.condition("ReplicaFailure"):
        return _gist(failure.message)
    if created < workload.wanted:
        meta = workload.metadata
        return await last_refusal(client, meta.namespace, {meta.uid}, pods)
    return None


async def last_refusal(
    client: KubeClient, namespace: str, makers: Container[str], pods: Sequence[Pod]
) -> str | None:
    """What the objects with these UIDs last failed to create, if no pod has been made since."""
    path = f"/api/v1/namespaces/{namespace}/events"
    events = [
        event
        for event in await list_of(client, path, _Event, {"fieldSelector": "type=Warning"})
        if event.involved_object.uid in makers
        and _FAILED_CREATE.search(event.reason)
        and not _FOLLOWER.search(event.message)
    ]
    last = max(events, key=lambda event: event.second, default=_Event())
    newest = max((pod.metadata.creation_timestamp or "" for pod in pods), default="")
    return _gist(last.message) if last.second >= newest[:_TO_THE_SECOND] else None


def _gist(message: str) -> str | None:
    return _PREAMBLE.sub("", message.rpartition("is forbidden: ")[2]) or None


def refusal_remedy(refusal: str, namespace: str) -> str:
    if refusal.startswith("exceeded quota: "):
        quota = refusal.removeprefix("exceeded quota: ").partition(",")[0]
        return f"raise the ResourceQuota {quota} of {namespace}, end pods there, or ask for less"
    if "failed calling webhook" in refusal:
        return "bring that webhook's server back; for ours, run `gpubus doctor`"
    return "correct that; its controller then tries again by itself"
