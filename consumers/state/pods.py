"""What the view keeps of a pod that wants a GPU."""

import re
import sys
from functools import lru_cache
from math import inf

from msgspec import Struct

from consumers.state.ledger import Charge, Stage
from consumers.state.refusals import Refusal
from consumers.state.residents import Readiness, Resident
from pipeline.assignment import CLAIM_ANNOTATION, UNGATED_ANNOTATION, Assignment, read_assignment
from pipeline.claims import SELECTS_ANNOTATION
from pipeline.consent import REPLACES_ANNOTATION, UNSAID, Consent, read_consent
from pipeline.cordon import JOB_DEADLINE_ANNOTATION, NO_RETRY_ANNOTATION
from pipeline.device_classes import UNLISTED
from pipeline.events import MalformedError
from pipeline.evictions import KeptAge, read_kept_age
from pipeline.gangs import Said, read_said
from pipeline.host import Host, host_need
from pipeline.kube.constraints import UNCONSTRAINED, Constraints, read_constraints
from pipeline.kube.objects import Pod
from pipeline.kube.selectors import rules_text
from pipeline.kube.stamps import seconds
from pipeline.lineage import deployment_of
from pipeline.manifests import GpushareUnit, gpushare_units, read_request
from pipeline.membership import Membership, membership_of
from pipeline.request import SCHEDULER_NAME, GpuRequest, RequestError, container_spans
from pipeline.teams import USER_ANNOTATION, Keep, Payer, payer_of

# The scheduler's message has our reasons and its own, and then remarks that explain nothing.
_REMARKS = re.compile(r" (?:no new claims to deallocate|still not schedulable|preemption: )")
IN_QUEUE = "gpubus keeps the pod in its queue: "
"""How our own message on a gated pod begins."""
_NO_LABELS: dict[str, str] = {}
_PASSING = frozenset({Refusal.LOADING, Refusal.BIND_PENDING})


class GpuPod(Struct, kw_only=True, gc=False):
    uid: str
    namespace: str
    name: str
    created: str
    queued_at: float
    """In seconds since 1970: its creation, or the removal of others' last scheduling gate."""
    kept_age: KeptAge | None = None
    """The place that it has from an evicted pod."""
    priority: int
    payer: Payer
    person: str
    """Whose work it is, or nothing if that is not known."""
    has_preferences: bool
    may_preempt: bool
    static: bool
    """The kubelet runs it from a file, and this object is only its mirror."""
    labels: dict[str, str] | None
    claim: str | None
    """The node of its claim, as written on the pod for a restart."""
    request: GpuRequest | None
    host: Host
    problem: str | None
    """Why there is no request: it is impossible or ambiguous."""
    node: str
    started: bool
    terminating: bool
    grace_s: int
    deadline_s: int = 0
    """The longest that it can run, by its own or its Job's word. 0 if neither says."""
    no_retry: bool = False
    message: str | None
    """The last word on why the pod waits: kube-scheduler's, or ours behind the gate."""
    refusals: dict[str, int] | None = None
    """Our last refusal of it: how many nodes gave each reason. Only the queue writes it."""
    resource_version: str = ""
    containers: tuple[str, ...] = ()
    """Until it is bound, the names of its app containers, with or without GPUs."""
    rules: bytes = b"{}"
    """Its `NodeRules`."""
    gpushare_units: int = 0
    ours: bool = False
    """It names our scheduler."""
    gated: bool = False
    """It has somebody else's scheduling gate."""
    behind_gate: bool = False
    """It has ours."""
    nominated: str = ""
    constraints: Constraints = UNCONSTRAINED
    volume_claims: tuple[str, ...] = ()
    uncounted: frozenset[str] = frozenset()
    """Resources that are left out of `host`, as kube-scheduler does not look for them on nodes."""
    readiness: Readiness = Readiness.PENDING
    said: Said | None = None
    gang: Membership | None = None
    """By what it has `said` alone, until the view has looked at its PodGroup and its owner."""
    owner: str = ""
    """The UID of what made it."""
    daemon: bool = False
    owner_name: str = ""
    """Such as `Job/train`."""
    consent: Consent = UNSAID
    controller: str = ""
    replaces: str | None = None
    """Why gpubus evicted the pod that this one replaces."""
    resources: frozenset[str] = frozenset()
    """The names of its extended resources."""
    ending: str | None = None
    """How it has ended, for the decision that is made as it is forgotten."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def waits_since(self) -> float:
        """What its place in the queue counts from."""
        return min(self.queued_at, self.kept_age.since) if self.kept_age else self.queued_at

    @property
    def resident(self) -> Resident:
        return Resident(
            namespace=self.namespace,
            name=self.name,
            node=self.node,
            need=self.host,
            labels=self.labels or _NO_LABELS,
            constraints=self.constraints,
            priority=self.priority,
            bound=bool(self.node),
            terminating=self.terminating,
            grace_s=self.grace_s,
            readiness=self.readiness,
            pinned=self.static or self.daemon or (self.payer.keep is Keep.YES and not self.request),
            owner_name=self.owner_name,
        )

    @property
    def running(self) -> bool:
        return self.started and not self.terminating

    @property
    def waiting(self) -> bool:
        """It was turned away, here or before we started, and the scheduler has set it aside."""
        turned_away = self.refusals is not None or self.message is not None
        return turned_away and not self.node and not self.terminating

    @property
    def told(self) -> bool:
        """Its message is ours."""
        return bool(self.message and self.message.startswith(IN_QUEUE))

    @property
    def refused_in_passing(self) -> bool:
        """It was refused for the service's own state, which says nothing of the nodes."""
        return not _PASSING.isdisjoint(self.refusals or ())


class Arrival(Struct, frozen=True, gc=False):
    """A pod, when the view first hears of it. A policy learns the mix of requests from these."""

    request: GpuRequest | None
    host: Host
    node: str
    """Empty unless the pod was bound by then, as most are after a restart."""
    ours: bool
    """It names our scheduler or wants a GPU."""


@lru_cache(maxsize=4096)
def _shared(request: GpuRequest) -> GpuRequest:
    """Replicas ask alike, so they can share one object."""
    return request


@lru_cache(maxsize=4096)
def _shared_labels(labels: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return {sys.intern(key): sys.intern(value) for key, value in labels}


@lru_cache(maxsize=4096)
def _extended(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(name for name in names if "/" in name)


def wants_gpu(pod: Pod) -> bool:
    try:
        return read_request(pod) is not None
    except RequestError:
        return True


def summarize(pod: Pod, unit: GpushareUnit) -> GpuPod:
    request, problem = None, None
    try:
        request = read_request(pod, unit)
    except RequestError as error:
        problem = str(error)
    owners, said = pod.metadata.owner_references or [], read_said(pod)
    containers = (*pod.spec.init_containers, *pod.spec.containers) if request else ()
    unscheduled = (
        condition.message
        for condition in pod.status.conditions
        if (condition.type, condition.status) == ("PodScheduled", "False")
        and (condition.reason != "SchedulingGated" or condition.message.startswith(IN_QUEUE))
    )
    created, labels = pod.metadata.creation_timestamp or "", pod.metadata.labels
    # A tenant can write this annotation too, but only to go further back in the queue.
    ungated = pod.annotations.get(UNGATED_ANNOTATION, "")
    ungated_s = int(ungated) if ungated.isdecimal() and len(ungated) < 12 else 0
    readiness = Readiness.READY if pod.ready else Readiness.UNREADY
    ours = pod.spec.scheduler_name == SCHEDULER_NAME
    vouched = ours and request and not pod.static  # The webhook writes no other pod's person.
    return GpuPod(
        uid=pod.metadata.uid,
        namespace=sys.intern(pod.metadata.namespace),
        name=pod.metadata.name,
        created=created,
        queued_at=max(seconds(created), ungated_s) if created else inf,
        kept_age=read_kept_age(pod),
        priority=pod.spec.priority,
        payer=payer_of(pod),
        person=sys.intern(pod.annotations.get(USER_ANNOTATION, "")[:253]) if vouched else "",
        has_preferences=pod.has_preferences,
        may_preempt=pod.spec.preemption_policy != "Never"
        and SELECTS_ANNOTATION not in pod.annotations,
        static=pod.static,
        labels=labels and _shared_labels(tuple(labels.items())),
        claim=pod.annotations.get(CLAIM_ANNOTATION),
        request=request and _shared(request),
        host=host_need(pod),
        problem=problem,
        node=sys.intern(pod.spec.node_name),
        started=pod.status.start_time is not None,
        terminating=pod.metadata.deletion_timestamp is not None,
        grace_s=pod.metadata.deletion_grace_period_seconds
        or pod.spec.termination_grace_period_seconds,
        deadline_s=_deadline_s(pod),
        no_retry=NO_RETRY_ANNOTATION in pod.annotations,
        message=next(unscheduled, None),
        resource_version="" if pod.spec.node_name else pod.metadata.resource_version,
        containers=() if pod.spec.node_name else tuple(c.name for c in pod.spec.containers),
        rules=rules_text(pod) if request or not pod.spec.node_name else b"{}",
        gpushare_units=0 if pod.spec.node_name else gpushare_units(pod),
        ours=ours,
        gated=bool(pod.spec.scheduling_gates and pod.others_gates),
        behind_gate=bool(pod.spec.scheduling_gates) and pod.behind_gate,
        nominated=pod.status.nominated_node_name if ours and not pod.spec.node_name else "",
        constraints=read_constraints(pod),
        volume_claims=pod.volume_claims,
        readiness=Readiness.PENDING if pod.status.phase == "Pending" else readiness,
        said=said,
        gang=membership_of(said),
        owner=sys.intern(pod.owner),
        owner_name=sys.intern(f"{owners[0].kind}/{owners[0].name}") if owners else "",
        daemon=any(owner.kind == "DaemonSet" for owner in owners),
        consent=read_consent(pod.annotations),
        controller=pod.controller if request or said or pod.spec.resource_claims else "",
        replaces=pod.annotations.get(REPLACES_ANNOTATION),
        resources=_extended(tuple(name for c in containers for name in c.resources.limits or ())),
    )


def _deadline_s(pod: Pod) -> int:
    of_job = pod.annotations.get(JOB_DEADLINE_ANNOTATION, "")
    limits = [int(of_job)] if of_job.isdecimal() and len(of_job) < 12 else []
    return min(filter(None, (*limits, pod.spec.active_deadline_seconds)), default=0)


def job_name(pod: GpuPod) -> str:
    """Its gang's name, or else its workload, such as `Job/train`, or else nothing."""
    if pod.gang:
        return pod.gang.gang.partition("/")[2][:253]
    if name := deployment_of(pod.owner_name, pod.labels or {}):
        return f"Deployment/{name}"[:320]
    return "" if pod.static else pod.owner_name[:320]


def queue_order(pod: GpuPod) -> tuple[int, float, str, str]:
    """Among like pods, the lowest goes first. It rests on nothing that a new leader would lack."""
    return -pod.priority, pod.waits_since, pod.namespace, pod.name


def scheduler_says(pod: GpuPod) -> str:
    return "" if pod.told else _REMARKS.split(pod.message or "")[0]


def lacks_listed_size(message: str) -> bool:
    """The scheduler offered us no node, and refused some for a size that they do not list."""
    return UNLISTED in message and not reached_us(message)


def reached_us(message: str) -> bool:
    """The scheduler's message has reasons of ours, so some nodes passed all its own filters."""
    return any(refusal in message for refusal in Refusal)


def charge_for(pod: GpuPod, node: str, assignment: Assignment, stage: Stage) -> Charge:
    """What a pod is charged for the cards that placement chose for it."""
    assert pod.request is not None
    return Charge(
        uid=pod.uid,
        pod=pod.key,
        node=node,
        stage=stage,
        assignment=assignment,
        loads=assignment.peak_loads({ask.container: ask.span for ask in pod.request.asks}),
        host=pod.host,
        priority=pod.priority,
        payer=pod.payer,
        person=pod.person,
        whole_cards=assignment.whole_cards,
    )


def plain_charge(uid: str, pod: Resident) -> Charge:
    """What a bound pod without GPUs takes of its node."""
    return Charge(
        uid=uid,
        pod=pod.key,
        node=pod.node,
        stage=Stage.BOOKED,
        assignment=None,
        loads={},
        host=pod.need,
        priority=pod.priority,
        payer=Payer(pod.namespace),
    )


def booking_of(pod: Pod, summary: GpuPod) -> Charge:
    """What a bound pod is charged, from its annotation."""
    try:
        assignment = read_assignment(pod)
    except MalformedError:
        assignment = None
    spans = {container.name: span for container, span in container_spans(pod)}
    loads = assignment.peak_loads(spans) if assignment else {}
    count = summary.request.peak_count if summary.request else 1
    return Charge(
        uid=summary.uid,
        pod=summary.key,
        node=summary.node,
        stage=Stage.BOOKED,
        assignment=assignment,
        loads=loads,
        host=summary.host,
        priority=summary.priority,
        payer=summary.payer,
        person=summary.person,
        whole_cards=0 if loads else count,
        running=summary.running,
        started_at=pod.status.start_time,
        bound_at=seconds(pod.scheduled_at) if pod.scheduled_at else None,
    )
