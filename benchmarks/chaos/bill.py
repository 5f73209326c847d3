"""Which pods make a team's reported GPU-hours differ from the audit's, and when."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from benchmarks.chaos.quotas import Hours
from benchmarks.chaos.timeline import Timeline
from consumers.accounting.reading import Reading
from consumers.accounting.report import moment, unknown_spans
from pipeline.accounts import Tenure
from pipeline.bus.base import Bus

_SHOWN = 12
_AFTERMATH_S = 10
"""A fault is named if it was in force so long before a pod's start or end."""


class Stored:
    """What the topic alone says. It lacks the last seconds, and what a standby has yet to add."""

    def __init__(self) -> None:
        self.tenures: dict[str, Tenure] = {}
        """By `namespace/name`."""
        self.hours: dict[str, float] = defaultdict(float)
        self.until = 0.0
        self.unwatched_s = 0.0

    async def read(self, bus: Bus, until: float) -> None:
        reading = Reading(until - 86400, until, self._add)
        await reading.read(bus, until)
        self.until = min(until, max((part.until for part in reading.watched.parts), default=0))
        spans = [each for each in unknown_spans(reading) if each.reason == "not-watched"]
        inner = (each for each in spans if each.since < moment(self.until))
        self.unwatched_s = sum((each.until - each.since).total_seconds() for each in inner)

    def _add(self, tenure: Tenure, held_s: float, *_: float) -> None:
        self.tenures[tenure.pod] = tenure
        gpus = sum(gpu.share for gpu in tenure.gpus)
        self.hours[tenure.pod.partition("/")[0]] += gpus * held_s / 3600


class Differences:
    """Times are of the monotonic clock, and `wall_s` more gives the time of day."""

    def __init__(self, hours: Hours, timeline: Timeline, until: float, wall_s: float) -> None:
        self._audited = {f"{each.team}/{name}": each for name, each in hours.tenures.items()}
        self._timeline = timeline
        self._until = until
        self._wall_s = wall_s

    def lines(
        self, team: str, reported: Mapping[str, float], stored: Mapping[str, Tenure]
    ) -> Iterator[str]:
        """`reported` has GPU-hours by pod."""
        out = {pod: 3600 * hours for pod, hours in reported.items() if pod.startswith(f"{team}/")}
        for pod, each in self._audited.items():
            if each.team == team:
                out[pod] = out.get(pod, 0) - each.gpu_seconds(self._until)
        over, under = (sum(most(0, s) for s in out.values()) for most in (max, min))
        yield f"{team}: {len(out)} pods, {over:+.1f} and {under:+.1f} GPU-seconds. The worst:"
        for pod in sorted(out, key=lambda pod: -abs(out[pod]))[:_SHOWN]:
            yield f"  {pod} {out[pod]:+.2f}: {self._account(pod, stored.get(pod))}"

    def _account(self, pod: str, stored: Tenure | None) -> str:
        if (audited := self._audited.get(pod)) is None:
            return "the audit never saw it hold a GPU"
        start, end = audited.start, min(audited.end, self._until)
        text = f"{audited.cards:.3f} GPUs from {self._moment(start)} to {self._moment(end)}"
        if stored is None:
            return f"{text}; not stored"
        return (
            f"{text}; stored with {sum(gpu.share for gpu in stored.gpus):.3f} GPUs, its start "
            f"{stored.start - self._wall_s - start:+.2f} s and its end "
            f"{stored.until - self._wall_s - end:+.2f} s"
        )

    def _moment(self, at: float) -> str:
        spans = self._timeline.spans
        near = {each.target for each in spans if each.start <= at <= each.end + _AFTERMATH_S}
        clock = time.strftime("%H:%M:%S", time.localtime(at + self._wall_s))
        return f"{clock} ({', '.join(sorted(near)) or 'no fault'})"
