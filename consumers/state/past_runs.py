"""The pods that have ended of late, from which start times are estimated."""

import re
import sys
from collections import deque
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod, job_name
from consumers.state.recent import RECALLED_S
from pipeline.kube.stamps import seconds
from pipeline.teams import Payer

RUNS_KEPT = 20_000
LONG_WAIT_S = 600
"""Shorter waits are not remembered."""
_SERVERS = ("Deployment/", "ReplicaSet/", "StatefulSet/", "DaemonSet/")
_NUMBERING = re.compile(r"\b[0-9a-f]{8,}\b|-[bcdfghjklmnpqrstvwxz2456789]{5}\b|\d+")
"""Counters, dates, hashes, and what Kubernetes adds to a `generateName`."""


class PastRun(NamedTuple):
    """One pod. Times are in seconds since 1970."""

    payer: Payer
    person: str
    job: str
    """As the accounts name it, or `Pod/NAME` for a pod that stands alone."""
    node: str
    devices: int
    cards: int
    """In thousandths, over all of its devices."""
    start_s: float
    end_s: float
    waited_s: float = 0.0

    @property
    def gang(self) -> bool:
        return "/" not in self.job


def job_or_pod(job: str, pod_name: str) -> str:
    return sys.intern(job or f"Pod/{pod_name}")


def family(job: str) -> str:
    """What the runs of a sweep or of a schedule share: `Job/tune-` for `Job/tune-17`."""
    return _NUMBERING.sub("", job)


def serves(job: str) -> bool:
    """Such a pod is replaced when it ends, so its end makes no room."""
    return job.startswith(_SERVERS)


def long_wait_s(pod: GpuPod | None, start_s: float) -> float:
    waited_s = start_s - pod.queued_at if pod else 0.0
    return round(waited_s, 3) if LONG_WAIT_S < waited_s < inf else 0.0


def run_of(charge: Charge, pod: GpuPod, cards: int, now_s: float) -> PastRun:
    """Until now."""
    start_s = min(now_s, seconds(charge.started_at)) if charge.started_at else now_s
    devices, job = charge.whole_cards or len(charge.loads), job_or_pod(job_name(pod), pod.name)
    times = start_s, now_s, long_wait_s(pod, start_s)
    return PastRun(charge.payer, charge.person, job, charge.node, devices, cards, *times)


class PastRuns:
    def __init__(self) -> None:
        self._runs: deque[PastRun] = deque(maxlen=RUNS_KEPT)

    def add(self, run: PastRun) -> None:
        if run.devices and run.cards and not serves(run.job):
            self._runs.append(run)

    def recall(self, earlier: Iterable[PastRun]) -> None:
        """Add those that had ended before this view began."""
        later, self._runs = self._runs, deque(maxlen=RUNS_KEPT)
        for run in (*sorted(earlier, key=lambda run: run.end_s), *later):
            self.add(run)

    def recent(self, now_s: float) -> tuple[list[PastRun], float]:
        """Those of the last days, and the time since which none has been dropped."""
        full = len(self._runs) == RUNS_KEPT
        since_s = max(now_s - RECALLED_S, self._runs[0].end_s if full else 0)
        return [run for run in self._runs if run.end_s >= since_s], since_s
