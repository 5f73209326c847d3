"""Trees of teams, read from our `Team` and from KAI's `Queue`, and what a pod says of its team.

docs/teams.md is the user's side of this file.
"""

import re
from collections.abc import Mapping
from enum import IntEnum
from fractions import Fraction
from functools import lru_cache
from math import isfinite
from typing import Any, NamedTuple

from msgspec.structs import replace

from pipeline.kube.objects import Metadata, Pod
from pipeline.kube.stamps import seconds
from pipeline.models import words
from pipeline.quantity import parse_duration, parse_quantity
from pipeline.quotas import ANY_MODEL, CARD, TEAM, Quota, QuotaKind, QuotaObject, Window

USER_ANNOTATION = "gpubus.io/user"
"""The person whose work a pod is. The webhook writes it, over whatever the manifest says."""
QUEUE_LABEL = "kai.scheduler/queue"
PREEMPTIBILITY_LABEL = "kai.scheduler/preemptibility"
VOLCANO_MARK = "volcano.sh/preemptable"
DEFAULT_QUEUE = "default-queue"
UNLIMITED = 10**9 * CARD
MOST_KEYS, MOST_WINDOWS, MOST_NAMESPACES = 64, 256, 10_000
VALID = "Valid"
"""The condition that names what is wrong with a Team or a Queue."""

_KEPT_FROM_PRIORITY = 100
_MOMENT = re.compile(r"(\d{4}-\d\d-\d\d)[Tt ](\d\d:\d\d:\d\d)(?:\.\d+)?(?:[Zz]|([-+]\d\d):(\d\d))")


class Keep(IntEnum):
    """Whether a pod asks never to be evicted."""

    NO = 0
    IN_A_QUEUE = 1
    """KAI takes a high priority to say so."""
    YES = 2


class Payer(NamedTuple):
    """All of a pod that decides which budgets it counts against."""

    namespace: str
    queue: str = ""
    keep: Keep = Keep.NO


_VOLCANO_KEEPS = dict.fromkeys(("false", "f", "0"), Keep.YES)
_VOLCANO_KEEPS |= dict.fromkeys(("true", "t", "1"), Keep.NO)
_shared = lru_cache(maxsize=4096)(Payer)


def payer_of(pod: Pod) -> Payer:
    labels = pod.metadata.labels or {}
    keep = read_keep(labels.get(PREEMPTIBILITY_LABEL, ""))
    if volcano_keeps(pod.metadata):
        keep = Keep.YES
    elif keep is None:
        keep = keep_by_priority(pod.spec.priority)
    queue = labels.get(QUEUE_LABEL) or labels.get("project", "")
    return _shared(pod.metadata.namespace, queue, keep)


def keep_by_priority(priority: int) -> Keep:
    """Of a pod that has no mark."""
    return Keep.IN_A_QUEUE if priority >= _KEPT_FROM_PRIORITY else Keep.NO


def read_keep(preemptibility: str) -> Keep | None:
    return {"non-preemptible": Keep.YES, "preemptible": Keep.NO}.get(preemptibility)


def read_volcano_keep(preemptable: str) -> Keep | None:
    """Volcano takes all of Go's ways to write a boolean."""
    return _VOLCANO_KEEPS.get(preemptable.lower())


def volcano_keeps(metadata: Metadata) -> bool:
    """Whether a pod or a PodGroup has Volcano's mark. Its annotation overrules its label."""
    notes, labels = metadata.annotations or {}, metadata.labels or {}
    mark = notes.get(VOLCANO_MARK) or labels.get(VOLCANO_MARK)
    return mark is not None and read_volcano_keep(mark) is Keep.YES


def over_limit(guarantee: Mapping[str, int], limit: Mapping[str, int]) -> str | None:
    """A key of the guarantee whose amount the limit does not allow."""
    for key, amount in guarantee.items():
        bounds = (most for name, most in limit.items() if words(name) <= words(key))
        if min(bounds, default=amount) < amount < UNLIMITED:
            return key
    return None


def read_team(kind: QuotaKind, item: QuotaObject) -> Quota:
    """What cannot be read is named in its problems, and gives the team nothing."""
    own, reading = item.metadata, _Reading()
    quota = Quota(
        kind=kind,
        namespace="",
        name=own.name,
        uid=own.uid,
        created=own.creation_timestamp or "",
        namespaces=(),
    )
    read = reading.team if kind == TEAM else reading.queue
    quota = read(quota, reading.map("spec", item.spec))
    return replace(quota, problems=tuple(dict.fromkeys(reading.problems))[:16])


class _Reading:
    def __init__(self) -> None:
        self.problems: list[str] = []

    def team(self, quota: Quota, spec: Mapping[str, Any]) -> Quota:
        least, most = (self._cards(name, spec.get(name)) for name in ("guarantee", "limit"))
        if key := over_limit(least, most):
            self.problems.append(f"its guarantee of {key} is over its limit; raise the limit")
        windows = self._list("windows", spec.get("windows"), MOST_WINDOWS)
        names = self._list("namespaces", spec.get("namespaces"), MOST_NAMESPACES)
        runtime = self._duration("minRuntime", spec.get("minRuntime"))
        weight = spec.get("weight")
        return replace(
            quota,
            parent=str(spec.get("parent") or ""),
            namespaces=tuple(sorted({str(name) for name in names})),
            min=least,
            max=most,
            weight=CARD if weight is None else self._thousandths("weight", weight),
            reclaim_after_s=runtime,
            preempt_after_s=runtime,
            windows=tuple(filter(None, map(self._window, windows))),
        )

    def queue(self, quota: Quota, spec: Mapping[str, Any]) -> Quota:
        """To KAI an absent figure is 0, and -1 is no bound."""
        resources = self.map("resources", spec.get("resources"))
        gpu = self.map("resources.gpu", resources.get("gpu"))
        least, most, weight = (
            UNLIMITED if gpu.get(key) == -1 else self._thousandths(key, gpu.get(key) or 0)
            for key in ("quota", "limit", "overQuotaWeight")
        )
        if not most:
            self.problems.append("its GPU limit is 0 or absent, which admits nothing; write -1")
        for name in ("cpu", "memory"):
            if self.map(f"resources.{name}", resources.get(name)).get("limit") not in (None, 0, -1):
                self.problems.append(f"its {name} limit is not enforced; use a ResourceQuota")
        rank = spec.get("priority")
        return replace(
            quota,
            parent=str(spec.get("parentQueue") or ""),
            min={ANY_MODEL: least} if least else {},
            max={} if most == UNLIMITED else {ANY_MODEL: most},
            weight=weight,
            rank=rank if isinstance(rank, int) else quota.rank,
            reclaim_after_s=self._duration("reclaimMinRuntime", spec.get("reclaimMinRuntime")),
            preempt_after_s=self._duration("preemptMinRuntime", spec.get("preemptMinRuntime")),
        )

    def map(self, name: str, given: Any) -> Mapping[str, Any]:
        if given is None or isinstance(given, dict):
            return given or {}
        self.problems.append(f"{name} is not read; write it as key: value")
        return {}

    def _list(self, name: str, given: Any, most: int) -> list[Any]:
        if given is None or (isinstance(given, list) and len(given) <= most):
            return given or []
        self.problems.append(f"{name} is not read; write a list of at most {most}")
        return []

    def _cards(self, name: str, given: Any) -> dict[str, int]:
        found: dict[str, int] = {}
        for written, value in self.map(name, given).items():
            key = " ".join(str(written).split())[:200]
            same = next((other for other in found if words(other) == words(key)), None)
            if (key != ANY_MODEL and not words(key)) or "/" in key:
                cure = 'write a model such as H100, or "*" for cards of any model'
                self.problems.append(f"{key!r} in its {name} names no model; {cure}")
            elif len(found) >= MOST_KEYS:
                self.problems.append(f"its {name} has over {MOST_KEYS} models; use shorter names")
            elif same:
                self.problems.append(f"its {name} has both {same} and {key}; keep one")
                found[same] = min(found[same], self._thousandths(f"{name} of {key}", value))
            else:
                found[key] = self._thousandths(f"{name} of {key}", value)
        return found

    def _thousandths(self, name: str, value: Any) -> int:
        try:
            exact = parse_quantity(str(value).strip()).value
        except ValueError:
            exact = Fraction(-1)
        if exact < 0:
            cure = "write a number such as 8 or 2.5"
            self.problems.append(f"its {name} is {str(value)[:40]!r}, and counts as 0; {cure}")
        return min(max(0, round(exact * CARD)), UNLIMITED)

    def _duration(self, name: str, given: Any) -> float | None:
        found = None if given is None else parse_duration(str(given))
        if found is None and given is not None:
            cure = "write a duration such as 90s, 30m or 12h"
            self.problems.append(f"its {name} is {str(given)[:40]!r}, and is not read; {cure}")
        return found

    def _window(self, given: Any) -> Window | None:
        spec = self.map("a window", given)
        since, until = (read_moment(str(spec.get(key))) for key in ("from", "until"))
        if since is None or until is None or until <= since:
            self.problems.append(
                f"its window from {str(spec.get('from'))[:40]} is not read; give it a from and a "
                "later until, each with its zone, such as 2027-03-04T08:00:00Z"
            )
            return None
        return Window(since, until, self._cards("window's guarantee", spec.get("guarantee")))


def read_moment(text: str) -> float | None:
    if not (match := _MOMENT.fullmatch(text.strip())):
        return None
    day, time, hours, minutes = match.groups("0")
    offset_s = int(hours) * 3600 + int(minutes) * (-60 if hours[0] == "-" else 60)
    return found - offset_s if isfinite(found := seconds(f"{day}T{time}")) else None
