"""What a campaign found, and its text."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from benchmarks.chaos.facts import JOB_KINDS, LARGE_KINDS, LARGE_VICTIMS, Violation
from benchmarks.chaos.faults.scene import Bites, Scene
from benchmarks.chaos.memory import Growth
from benchmarks.chaos.plain import PlainLatency, percentile, plain_latency
from benchmarks.chaos.plan import LANES
from benchmarks.chaos.quotas import deviations, misreported
from benchmarks.chaos.starts import Outcome
from benchmarks.chaos.workload import Workload

_SHOWN = 5
_PREEMPTIONS_A_LARGE_ONE = 40
_REQUEUES_FOR_EACH_KIND = 8
_TIMED = (
    Violation.PLAIN_DELAYED,
    Violation.LEFT_WAITING,
    Violation.NEEDLESS_EVICTION,
    Violation.VAIN_EVICTION,
    Violation.PARTIAL_GANG,
    Violation.GUARANTEE_TAKEN,
    Violation.RETRY_SPENT,
    Violation.NOT_REQUEUED,
    Violation.WRONG_HOURS,
)
"""The checks that a server which is starved of CPU could fail."""
_SAFETY = [kind for kind in Violation if kind not in _TIMED]


class Report:
    def __init__(self, scene: Scene, workload: Workload) -> None:
        self.scene = scene
        self.workload = workload
        self.faults: Counter[str] = Counter()
        self.bites: dict[str, Counter[str]] = defaultdict(Counter)
        self.given_up: list[str] = []
        """The large preemptions that did not come to an end."""
        self.memory: dict[str, Growth] = {}
        self.hours: tuple[dict[str, float], dict[str, float]] = {}, {}
        """By team: the audit's, and the report's."""
        self.stored_hours: tuple[dict[str, float], dict[str, float]] = {}, {}
        """The same for the topic alone, without the witness's own books."""
        self.unstored_s = 0.0
        self.differences: dict[str, list[str]] = {}
        """By team, the pods on which the audit and the report differ most."""
        self.unwatched: list[tuple[datetime, datetime]] = []
        self.unsized_pod_hours = 0.0
        self._load: list[tuple[int, int]] = []

    @property
    def seconds(self) -> int:
        return len(self._load)

    def sample(self) -> None:
        self._load.append((self.scene.auditor.booked_mib, self.scene.auditor.waiting))

    def progress(self) -> str:
        return ", ".join(f"{count} {what}" for what, (count, _) in self._progress().items())

    def short_of(self) -> list[str]:
        """The campaign goes on until nothing is listed. No count here ever falls."""
        auditor, settings = self.scene.auditor, self.scene.settings
        large, evictions = auditor.starts.large(), auditor.evictions
        counts = self._progress() | {
            "pods without GPUs": (len(self.workload.plain_asked_at), min(settings.pods, 1)),
            "gangs that ran to their end": (auditor.gangs.finished, min(settings.gangs, 1)),
            "large preemptions": (large.total(), min(settings.preemptions, 1)),
        }
        least = settings.preemptions // _PREEMPTIONS_A_LARGE_ONE
        for kind in LARGE_KINDS:
            counts[f"starts after {LARGE_VICTIMS} evictions ({kind})"] = large[kind], least
        for form in JOB_KINDS:
            goal = settings.requeues // _REQUEUES_FOR_EACH_KIND
            counts[f"requeues of Jobs ({form})"] = auditor.batch.restarts[form], goal
        if auditor.quotas.in_tree:
            counts["reclaims by the tree's teams"] = evictions.reclaimers().total(), least
        return [f"only {n} {what}, of {goal}" for what, (n, goal) in counts.items() if n < goal]

    def _progress(self) -> dict[str, tuple[int, int]]:
        settings = self.scene.settings
        return {
            "pods": (self.workload.created, settings.pods),
            "gangs": (len(self.workload.gang_sizes), settings.gangs),
            "preemptions": (self.scene.auditor.evictions.preemptors, settings.preemptions),
            "requeues": (self.scene.auditor.batch.restarts.total(), settings.requeues),
        }

    def injected(self, kind: str, bites: Bites) -> None:
        self.faults[kind] += 1
        self.bites[kind].update(bites)
        if not any(bites.values()):
            self.scene.mishaps.append(f"{kind} did not bite")

    def unsafe(self) -> list[str]:
        """The failures that no slowness of the machine can explain."""
        refused = self.workload.owner.webhook_refusals
        return [
            *self._found(_SAFETY),
            *(f"{name} met the webhook" for name in refused.keys() & self.workload.plain_asked_at),
            *self.scene.mishaps,
        ]

    def missed(self) -> list[str]:
        """The targets of time, memory and number that were missed."""
        return [
            *self._found(_TIMED),
            *self.given_up,
            *self.short_of(),
            *(f"the memory of {name} grew by {g}" for name, g in self.memory.items() if g.leaks),
        ]

    def text(self) -> str:
        failures = self.unsafe() + self.missed()
        verdict = "\n- ".join(["FAILED", *failures]) if failures else "PASSED"
        faults = [
            (kind, count, _counts(self.bites[kind]))
            for kind in LANES
            if (count := self.faults[kind])
        ]
        violations = [(kind, len(found)) for kind, found in self._violations().items()]
        parts = [
            self._summary(),
            _table(("Fault", "Times", "How it bit"), faults),
            _table(("Violation", "Count"), violations),
            _table(("Measure", "Result"), list(self._measures())),
            *("\n".join(self.differences.get(team, ())) for team in misreported(*self.hours)),
            verdict,
        ]
        return "\n\n".join(parts)

    def _summary(self) -> str:
        settings, workload = self.scene.settings, self.workload
        usable = self.scene.auditor.usable_mib
        booked, waiting = zip(*self._load or [(0, 0)], strict=True)
        return (
            f"Seed {settings.seed}: {self.faults.total()} faults, {self.progress()} in "
            f"{self.seconds} s, with a Lease of {settings.lease_s} s and a bind deadline of "
            f"{settings.bind_deadline_s} s{'' if settings.fenced else ', WITHOUT THE FENCE'}.\n"
            f"{workload.gpu_pods} pods wanted GPUs. Of those, {workload.withdrawn} were withdrawn, "
            f"and {len(workload.owner.webhook_refusals)} had to be created again because the "
            f"webhook was out.\nAt the median, {statistics.median(booked) / sum(usable):.0%} of "
            f"the memory of {len(usable)} cards was booked, and "
            f"{statistics.median(waiting):.0f} pods waited."
        )

    def _measures(self) -> Iterator[tuple[str, str]]:
        scene, plain = self.scene, self._plain()
        for name in ("SIGTERM", "SIGKILL"):
            times = defaultdict(list)
            for signal, start, end in scene.failovers:
                if signal == name:
                    beside = scene.timeline.touches(start, end, set(LANES.values()) - {"servers"})
                    times["beside other faults" if beside else "alone"].append(end - start)
            for company, seconds in sorted(times.items()):
                yield f"Failover after {name}, {company}", _spread(seconds)
        yield from self._features()
        yield "Longest wait of a pod that fits", f"{scene.auditor.longest_wait_s:.1f} s"
        yield "Pods without GPUs, no fault", _spread(plain.calm)
        yield "Pods without GPUs, during faults", _spread(list(plain.faulted.values()))
        yield "Pods without GPUs, limit", f"{plain.limit_s:.2f} s"
        for name, growth in self.memory.items():
            yield f"Memory of {name}", str(growth)

    def _features(self) -> Iterator[tuple[str, str]]:
        auditor = self.scene.auditor
        sizes = sorted(Counter(self.workload.gang_sizes).items())
        yield "Gangs by size", ", ".join(f"{count} of {size}" for size, count in sizes)
        yield "Gangs", _counts(auditor.gangs.outcomes)
        yield "Gangs, time partial", _spread(auditor.gangs.partial_s)
        yield "Pods evicted", str(auditor.evictions.pods)
        yield "Evictions that were excused", _counts(self._judge_evictions())
        outcomes, large = self._judge_starts(), auditor.starts.large()
        yield "Evictions, by what became of their job", _counts({o: outcomes[o] for o in Outcome})
        yield "From a job's first eviction to its start", _spread(auditor.starts.waits_s())
        yield f"Starts after {LARGE_VICTIMS} evictions", _counts({k: large[k] for k in LARGE_KINDS})
        yield "Reclaims by the tree's teams", _counts(auditor.evictions.reclaimers())
        batch = auditor.batch
        yield "Batch Jobs", str(len(batch.all))
        yield "Jobs evicted and started again", _counts({k: batch.restarts[k] for k in JOB_KINDS})
        yield "From a Job's eviction until its pods wait again", _spread(batch.requeued_s)
        yield "Disruptions under a budget", str(auditor.budgets.disruptions)
        peaks = (f"{limit} {peak / limit.most:.1%}" for limit, peak in auditor.quotas.peaks.items())
        yield "Quotas, at their fullest", ", ".join(peaks) or "none"
        for team, part in deviations(*self.hours).items():
            yield f"GPU-hours of {team}", f"{self.hours[0].get(team, 0):.4f}, reported {part:+.2%}"
        parts = deviations(*self.stored_hours).values()
        text = ", ".join(f"{part:+.2%}" for part in parts)
        yield "The same, from the topic alone", f"{text}, with {self.unstored_s:.0f} s not watched"
        spans = (
            f"{since.astimezone():%H:%M:%S} for {(until - since).total_seconds():.1f} s"
            for since, until in self.unwatched
        )
        yield "Spans that the report calls not watched", ", ".join(spans) or "none"
        yield "Pod-hours of unknown size", f"{self.unsized_pod_hours:.4f}"

    def _judge_evictions(self) -> Counter[str]:
        auditor = self.scene.auditor
        return auditor.evictions.judge(auditor.violations, self.scene.timeline.touches)

    def _judge_starts(self) -> Counter[Outcome]:
        auditor, wall_s = self.scene.auditor, time.time() - time.monotonic()
        timeline = self.scene.timeline
        return auditor.starts.judge(auditor.violations, timeline, auditor.ticked_at, wall_s)

    def _plain(self) -> PlainLatency:
        bound_at = self.scene.auditor.bound_at
        return plain_latency(self.workload.plain_asked_at, bound_at, self.scene.timeline)

    def _violations(self) -> dict[Violation, dict[str, str]]:
        self._judge_evictions()
        self._judge_starts()
        found = {kind: self.scene.auditor.violations[kind] for kind in Violation}
        return found | {
            Violation.PLAIN_DELAYED: self._plain().delayed(),
            Violation.WRONG_HOURS: misreported(*self.hours),
        }

    def _found(self, kinds: Sequence[Violation]) -> list[str]:
        found = self._violations()
        return [f"{k}: {pod} {text}" for k in kinds for pod, text in [*found[k].items()][:_SHOWN]]


def _counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count} {what}" for what, count in counts.items()) or "none"


def _spread(seconds: Sequence[float]) -> str:
    if not seconds:
        return "none"
    return f"median {percentile(seconds, 50):.2f} s, worst {max(seconds):.2f} s, of {len(seconds)}"


def _table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
