"""What the audit reads from a pod, and the kinds of thing that it can find wrong."""

from collections import defaultdict
from collections.abc import Callable, Container
from enum import StrEnum
from typing import NamedTuple

from benchmarks.audit import Json

GANG_LABEL = "pod-group.scheduling.sigs.k8s.io/name"
SIZE_LABEL = "pod-group.scheduling.sigs.k8s.io/min-available"
CLAIM = "gpubus.io/claim"
RECOVERY_S = 30
START_WITHIN_S = 30
"""From an eviction to the start of the job that it was for."""
ROLL_BACK_S = 60
HOURS_WITHIN = 0.005

Touches = Callable[[float, float, Container[str]], bool]
"""Whether a fault of one of these targets was in force at some time between two others."""


class LargeKind(NamedTuple):
    """Of a preemption that takes `LARGE_VICTIMS` victims or more."""

    reason: str
    """That of its victims' events."""
    form: str
    """Whole `cards` or `shares` go for one pod, or anything goes for a `gang`."""

    def __str__(self) -> str:
        return f"{self.reason.lower()} {'for a gang' if self.form == 'gang' else self.form}"


REASONS = ("Preempted", "Reclaimed")
LARGE_VICTIMS = 8
LARGE_KINDS = [LargeKind(why, form) for form in ("cards", "shares", "gang") for why in REASONS]
LARGE_TEAMS = UNLIMITED, LENDER, BORROWER = "unlimited", "lender", "borrower"
"""The namespaces in which the campaign stages such preemptions."""


class JobKind(NamedTuple):
    """Of a batch Job. One with several workers is a gang."""

    workers: int
    restart_policy: str

    def __str__(self) -> str:
        return f"{self.workers} x {self.restart_policy}"


JOB_KINDS = [JobKind(*k) for k in ((8, "Never"), (1, "OnFailure"), (8, "OnFailure"), (1, "Never"))]


class Violation(StrEnum):
    OVER_BOOKED = "over-booked cards"
    BOOKING_LOST = "bookings lost, changed or wrong"
    PLAIN_DELAYED = "pods without GPUs delayed"
    LEFT_WAITING = f"pods and gangs that fit and waited over {RECOVERY_S} s"
    NEEDLESS_EVICTION = "pods evicted for one that fitted, or was about to"
    VAIN_EVICTION = f"jobs that evicted and did not start in {START_WITHIN_S} s"
    TWO_NODES = "preemptors with victims on two nodes"
    OVER_BUDGET = "disruption budgets exceeded"
    PARTIAL_GANG = "gangs partial for longer than the roll-back time"
    SPLIT_GANG = "gangs evicted only in part"
    OVER_QUOTA = "quotas and limits exceeded"
    GUARANTEE_TAKEN = "pods that another team took from within a guarantee"
    JOB_FAILED = "Jobs that failed"
    RETRY_SPENT = "Jobs that spent a retry"
    NOT_REQUEUED = f"Jobs suspended or short of pods for over {RECOVERY_S} s"
    WRONG_HOURS = f"teams whose reported GPU-hours are over {HOURS_WITHIN:.1%} out"


class Findings(defaultdict[Violation, dict[str, str]]):
    """Of each kind, what was first found about each pod or gang."""

    def __init__(self) -> None:
        super().__init__(dict)

    def add(self, kind: Violation, name: str, text: str) -> None:
        self[kind].setdefault(name, text)


def name_of(pod: Json) -> str:
    return str(pod["metadata"]["name"])


def team_of(pod: Json) -> str:
    return str(pod["metadata"]["namespace"])


def node_of(pod: Json) -> str:
    return str(pod["spec"].get("nodeName", ""))


def priority_of(pod: Json) -> int:
    return int(pod["spec"].get("priority", 0))


def labels_of(pod: Json) -> dict[str, str]:
    return pod["metadata"].get("labels") or {}


def job_of(pod: Json) -> str:
    """Its gang's name, or else its own."""
    return labels_of(pod).get(GANG_LABEL) or name_of(pod)


def owner_of(pod: Json) -> str:
    """The name of its batch Job, if it has one."""
    return next((str(owner["name"]) for owner in pod["metadata"].get("ownerReferences", ())), "")


def size_of(pod: Json) -> int:
    """Of its job."""
    return int(labels_of(pod).get(SIZE_LABEL, 1))


def claim_of(pod: Json) -> str:
    return str(pod["metadata"].get("annotations", {}).get(CLAIM, ""))


def is_stopping(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def condition(pod: Json, kind: str) -> Json:
    return next((c for c in pod["status"].get("conditions", ()) if c["type"] == kind), {})
