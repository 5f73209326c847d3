"""Follows each gang from its first bound member to its last. It has no I/O and no clock."""

import math
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.audit import Json
from benchmarks.chaos.facts import (
    RECOVERY_S,
    ROLL_BACK_S,
    Findings,
    Touches,
    Violation,
    job_of,
    name_of,
    node_of,
    owner_of,
    size_of,
)

_EVICTING_S = 5
"""For a new leader to list the pods, and for the evictions of a roll-back themselves."""
_HALTING = frozenset({"servers", "api-server"})


@dataclass
class Gang:
    size: int
    running: dict[str, str] = field(default_factory=dict)
    """The node of each member that is bound, and not stopping."""
    nodes: set[str] = field(default_factory=set)
    """All that it has had."""
    was_whole: bool = False
    evicted: bool = False
    dismissed: bool = False
    partial_since: float = math.inf


class Gangs:
    def __init__(self, findings: Findings) -> None:
        self.all: dict[str, Gang] = {}
        self.partial: dict[str, Gang] = {}
        self.partial_s: list[float] = []
        """How long each took from its first Binding to its last, or to the end of its roll-back."""
        self.given_up: set[str] = set()
        """Those of which a fault may have cut the eviction short, so that the rest will stay."""
        self._findings = findings

    @property
    def outcomes(self) -> Counter[str]:
        return Counter(
            ("preempted" if gang.evicted else "ran") if gang.was_whole else "rolled back"
            for gang in self.all.values()
            if gang.was_whole or gang.evicted
        )

    @property
    def finished(self) -> int:
        """How many ran whole until their owners ended them. Unlike the outcomes, it never falls."""
        return sum(g.was_whole and not (g.running or g.evicted) for g in self.all.values())

    def running(self, name: str) -> int:
        return len(self.all[name].running) if name in self.all else 0

    def bound(self, pod: Json, now: float) -> None:
        if size_of(pod) > 1:
            gang = self.all.setdefault(job_of(pod), Gang(size_of(pod)))
            gang.running[name_of(pod)] = node_of(pod)
            if gang.evicted and owner_of(pod) and len(gang.running) in (1, gang.size):
                # Its Job has replaced the victims. If none is left, the gang starts afresh.
                gang.evicted, gang.was_whole = False, len(gang.running) > 1
            gang.nodes.add(node_of(pod))
            self._changed(job_of(pod), now)

    def stops(self, pod: Json, now: float, *, dismissed: bool) -> None:
        if (gang := self.all.get(job_of(pod))) and gang.running.pop(name_of(pod), None):
            gang.dismissed |= dismissed
            gang.evicted |= not dismissed
            self._changed(job_of(pod), now)

    def tick(self, now: float, touches: Touches) -> None:
        """Each new leader gives a partial gang the whole roll-back time."""
        for name, gang in self.partial.items():
            text = (
                f"has had {len(gang.running)} of {gang.size} for {now - gang.partial_since:.0f} s"
            )
            if not gang.was_whole:
                start = now - ROLL_BACK_S - _EVICTING_S
                if gang.partial_since < start and not touches(start, now, _HALTING):
                    self._findings.add(Violation.PARTIAL_GANG, name, text)
            elif now - gang.partial_since > RECOVERY_S:
                if not touches(gang.partial_since - 1, now, _HALTING):
                    self._findings.add(Violation.SPLIT_GANG, name, text)
                self.given_up.add(name)

    def _changed(self, name: str, now: float) -> None:
        gang = self.all[name]
        if 0 < len(gang.running) < gang.size and not gang.dismissed:
            gang.partial_since, self.partial[name] = min(gang.partial_since, now), gang
            return
        if self.partial.pop(name, None) and not gang.was_whole:
            self.partial_s.append(now - gang.partial_since)
        gang.partial_since = math.inf
        gang.was_whole |= len(gang.running) >= gang.size
