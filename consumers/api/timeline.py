"""What `/v1/timeline` returns: one job's story, from its pods' decisions. See docs/api.md.

The command reads it, so it imports nothing of the server.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from pipeline.endings import ENDINGS
from pipeline.events import Decision

_TOGETHER = timedelta(seconds=60)
_LAG = timedelta(seconds=3)
"""A pod's creation is rounded down to a second, and a decision is stored a little late."""
_NAMED = 20

Past = tuple[datetime, Decision]


class Moment(Struct, kw_only=True):
    """What happened to one of a job's pods, or within a minute to several."""

    time: datetime
    what: str
    """`queued`, `started`, `evicted` by gpubus, or `ended` in any other way."""
    again: bool = False
    """It was queued or started after an eviction."""
    cause: str | None = None
    """One word, as in a decision."""
    reason: str = ""
    """The same as a sentence, without its full stop."""
    for_job: str | None = None
    """The pod or gang that got the room, if there is one and the reader may see it."""
    count: int = 0
    pods: list[str] = []
    """The first 20."""
    nodes: list[str] = []


class Timeline(Struct, kw_only=True):
    namespace: str
    job: str
    items: list[Moment]
    """Oldest first."""
    cut_short: bool = False
    """It has more decisions than are read, so the oldest moments are missing."""
    part_of: list[str] = []
    """What its newest pod is a part of, such as `job/train`."""


def evicts(decision: Decision) -> bool:
    """An eviction for overuse has the kind `warning`, and older records have no cause."""
    overuse = decision.kind == "warning" and decision.cause is not None
    return overuse or decision.kind in ("preempted", "evicted")


def moments(past: Sequence[Past]) -> list[Moment]:
    """`past` is in the order of time."""
    found: list[Moment] = []
    recent: dict[tuple[str, str], Moment] = {}
    evicted = False
    for time, what, decision in sorted(_happenings(past), key=lambda each: each[0]):
        reason = {"evicted": decision.reason, "ended": ENDINGS.get(decision.cause or "")}.get(what)
        moment = recent.get(key := (what, reason or ""))
        if moment is None or time - moment.time > _TOGETHER:
            if what == "evicted":
                recent, evicted = {}, True
            elif what == "started":
                recent = {k: each for k, each in recent.items() if each.what == "queued"}
            elif what == "ended":
                recent = {k: each for k, each in recent.items() if each.what != "started"}
            moment = recent[key] = Moment(time=time, what=what, again=evicted and reason is None)
            if reason is not None:
                moment.cause, moment.reason = decision.cause, reason
                moment.for_job = decision.for_job or None
            found.append(moment)
        moment.count += 1
        node = decision.node if what != "queued" else None
        for names, name in ((moment.pods, decision.pod), (moment.nodes, node)):
            if name and name not in names and len(names) < _NAMED:
                names.append(name)
    return found


def _happenings(past: Sequence[Past]) -> Iterator[tuple[datetime, str, Decision]]:
    """Each of the four happens to a pod at most once."""
    victims = {decision.pod_uid for _, decision in past if evicts(decision)}
    seen: set[tuple[str | None, str]] = set()
    last_eviction = None
    for time, decision in past:
        uid = decision.pod_uid
        if decision.queued_s and (uid, "queued") not in seen:
            seen.add((uid, "queued"))
            created = datetime.fromtimestamp(decision.queued_s, UTC)
            if last_eviction and created <= last_eviction <= created + _LAG:
                created = last_eviction
            yield created, "queued", decision
        if evicts(decision):
            what, last_eviction = "evicted", time
        elif decision.kind in ("bound", "started"):
            what = "started"
        elif decision.kind == "stopped" and uid not in victims:
            what = "ended"
        else:
            continue
        if (uid, what) not in seen:
            seen.add((uid, what))
            yield time, what, decision
