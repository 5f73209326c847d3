"""Checks a cluster from what the API server holds, and from nothing else.

It shares no logic with the server, so that a fault there cannot hide itself here.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from itertools import combinations, cycle, islice
from typing import Any, NamedTuple

from gpubus.sim.node import CARDS_ANNOTATION
from pipeline.routing import MODE_LABEL

Json = dict[str, Any]

BOOKING = "gpubus.io/assignment"
_SLOTS = 48
_JUDGED = {"gpu", "gpumem", "gpumem-percentage", "gpucores"}
_MOST_CONTAINERS = 4


@dataclass
class Audit:
    over_booked: list[str] = field(default_factory=list)
    wrong_bookings: list[str] = field(default_factory=list)
    """Bound GPU pods whose assignment is missing, or is not what they asked for."""
    would_fit: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    """Waiting pods that ask in a form beyond this audit: it knows HAMi's, in a few containers."""
    bound: int = 0
    waiting: int = 0
    cards: int = 0
    cards_allocated: float = 0
    """The sum over all cards of the part of their memory that is booked."""

    @property
    def findings(self) -> list[str]:
        return [*self.over_booked, *self.wrong_bookings, *self.would_fit, *self.unjudged]


def audit(nodes: list[Json], pods: list[Json]) -> Audit:
    """Audit a local stack, given the items of its node and pod lists."""
    result, books = Audit(), Books(nodes)
    live = [pod for pod in pods if not has_ended(pod)]
    waiting = [pod for pod in live if not pod["spec"].get("nodeName")]
    result.bound, result.waiting = len(live) - len(waiting), len(waiting)
    for pod in live:
        if pod["spec"].get("nodeName"):
            result.wrong_bookings += books.charge(pod)
    for node in books.nodes.values():
        result.over_booked += node.over_booked()
        result.cards += len(node.usable)
        result.cards_allocated += sum(node.booked[u].mib / mib for u, mib in node.usable.items())
    room_for = cache(books.room_for)
    for pod in waiting:
        name = pod["metadata"]["name"]
        if (wish := wish_of(pod)) is None:
            result.unjudged.append(f"{name} waits, and the audit cannot tell whether it should")
        elif room := room_for(wish):
            result.would_fit.append(f"{name} waits, but would fit on {room}")
    return result


class CardUse(NamedTuple):
    """Of one card."""

    mib: int = 0
    cores: int = 0
    shares: int = 0
    exclusive: int = 0
    slices: int = 0
    """The MIG instances on each memory slice, counted in one byte a slice."""

    def plus(self, other: "CardUse", times: int = 1) -> "CardUse":
        return CardUse(*[a + times * b for a, b in zip(self, other, strict=True)])

    def billed(self, usable: int) -> float:
        """One pod's part of the card: of its memory, or all of it if no other pod may join."""
        return 1.0 if self.exclusive else self.mib / usable

    def exceeds(self, usable: int) -> bool:
        crowded = self.shares > (1 if self.exclusive else _SLOTS)
        overlaps = self.slices and max(self.slices.to_bytes(16)) > 1
        return self.mib > usable or self.cores > 100 or crowded or bool(overlaps)


class CardAsk(NamedTuple):
    """Of one container."""

    stages: range
    cards: int
    mib: int | None
    percent: int
    cores: int
    profile: str = ""
    """Of MIG. The audit knows of one instance a container."""

    @property
    def whole(self) -> bool:
        return (self.mib, self.percent, self.cores, self.profile) == (None, 100, 100, "")

    def on(self, usable: int) -> CardUse:
        return _use(usable * self.percent // 100 if self.mib is None else self.mib, self.cores)


class Use(NamedTuple):
    """The released form of `CardUse`, without MIG."""

    mib: int = 0
    cores: int = 0
    shares: int = 0
    exclusive: int = 0

    def plus(self, other: "Use", times: int = 1) -> "Use":
        return Use(*CardUse(*self).plus(CardUse(*other), times)[:4])

    def exceeds(self, usable: int) -> bool:
        return CardUse(*self).exceeds(usable)


class Ask(NamedTuple):
    """The released form of `CardAsk`, without MIG."""

    stages: range
    cards: int
    mib: int | None
    percent: int
    cores: int

    def on(self, usable: int) -> Use:
        return Use(*CardAsk(*self).on(usable)[:4])


class Wish(NamedTuple):
    """All that decides where a waiting pod fits."""

    asks: tuple[CardAsk, ...]
    needs: tuple[tuple[str, int], ...]
    """In thousandths."""
    selector: frozenset[tuple[str, str]]


_Share = tuple[str, range, CardUse]
"""A card's UUID, the stages in which a container holds part of it, and that part."""


class NodeBook:
    def __init__(self, node: Json) -> None:
        metadata, allocatable = node["metadata"], node["status"]["allocatable"]
        self.name: str = metadata["name"]
        self.labels: dict[str, str] = metadata["labels"]
        self.free = {
            key: int(1000 * _number(allocatable[key])) for key in ("cpu", "memory", "pods")
        }
        cards = json.loads(metadata["annotations"][CARDS_ANNOTATION])
        self.usable: dict[str, int] = {card["uuid"]: card["usable_mib"] for card in cards}
        self.model: str = cards[0]["model"] if cards else ""
        self.booked = dict.fromkeys(self.usable, CardUse())
        self.profiles: dict[str, dict[str, Json]] = {
            card["uuid"]: {each["name"]: each for each in card["mig"]}
            for card in cards
            if "mig" in card
        }
        """Of the cards in MIG mode."""
        self.observed = self.labels.get(MODE_LABEL) == "observe"
        self.rooms: dict[Wish, int] = {}
        """What `room` has found since the last change."""

    def over_booked(self) -> list[str]:
        return [
            f"{self.name} {uuid} has {use._asdict()} of {self.usable[uuid]} MiB"
            for uuid, use in self.booked.items()
            if use.exceeds(self.usable[uuid])
        ]

    def suits(self, wish: Wish) -> bool:
        """Whether it could run here at all. In doubt it could."""
        named = any(ask.profile for ask in wish.asks)
        plain = len(self.profiles) < len(self.usable)
        whole = all(ask.whole for ask in wish.asks)
        kind = whole if self.observed else bool(self.profiles) if named else plain or not whole
        return kind and wish.selector <= self.labels.items()

    def room(self, wish: Wish) -> int:
        """For how many such pods. A pod of several cards or containers is counted only once."""
        if (room := self.rooms.get(wish)) is None:
            host = min(self.free[key] // amount for key, amount in wish.needs if amount)
            fits = host > 0 and self.suits(wish) and self.can_arrange(wish.asks)
            simple = [ask.cards for ask in wish.asks] == [1]
            cards = (self._copies(uuid, wish.asks[0]) for uuid in self.usable)
            room = self.rooms[wish] = min(host, sum(cards)) if fits and simple else int(fits)
        return room

    def instance(self, uuid: str, profile: str, start: int) -> CardUse | None:
        """None if the card has no such position."""
        row = self.profiles.get(uuid, {}).get(profile)
        if row is None or start not in row["starts"]:
            return None
        slices = sum(256**at for at in range(start, start + row["memory_slices"]))
        return CardUse(row["memory_mib"], shares=1, slices=slices)

    def offers(self, uuid: str, ask: CardAsk) -> list[CardUse]:
        """Only a request that names its profile is known to fit a MIG card."""
        if uuid not in self.profiles:
            return [] if ask.profile else [ask.on(self.usable[uuid])]
        starts = self.profiles[uuid].get(ask.profile, {}).get("starts", ())
        return [use for start in starts if (use := self.instance(uuid, ask.profile, start))]

    def _copies(self, uuid: str, ask: CardAsk) -> int:
        total, count = self.booked[uuid], 0
        for use in self.offers(uuid, ask):
            while not (more := total.plus(use)).exceeds(self.usable[uuid]):
                total, count = more, count + 1
        return count

    def take_whole(self, count: int) -> None:
        """The kubelet picks the cards of an `observe` node, so any will do for the count."""
        total = sum(use.shares for use in self.booked.values()) + count
        for at, (uuid, mib) in enumerate(self.usable.items()):
            times = len(range(at, total, len(self.usable)))
            self.booked[uuid] = CardUse().plus(_use(mib, 100), times)

    def holds(self, shares: Iterable[_Share]) -> bool:
        """Whether one more pod's shares fit beside what is booked."""
        return not any(
            self.booked[uuid].plus(use).exceeds(self.usable[uuid])
            for uuid, use in _peaks(shares).items()
        )

    def can_arrange(self, asks: tuple[CardAsk, ...], placed: tuple[_Share, ...] = ()) -> bool:
        if not asks:
            return True
        ask = CardAsk(*asks[0])
        offers = ((uuid, ask.stages, use) for uuid in self.usable for use in self.offers(uuid, ask))
        roomy = [share for share in offers if self.holds((*placed, share))]
        choices = combinations(roomy, ask.cards)
        return any(self.can_arrange(asks[1:], placed + chosen) for chosen in choices)


class Books:
    """What is booked on each card, as pods come and go."""

    def __init__(self, nodes: Iterable[Json]) -> None:
        self.nodes = {book.name: book for book in map(NodeBook, nodes)}

    def charge(self, pod: Json, times: int = 1) -> list[str]:
        """Count a bound pod, or with -1 take it back. Returns what is wrong with its booking."""
        node = self.nodes[pod["spec"]["nodeName"]]
        shares, faults = _booking(pod, node)
        node.rooms.clear()
        if node.observed:
            node.take_whole(sum(use.shares for use in _peaks(shares).values()) * times)
            shares = []
        for key, amount in _needs(pod).items():
            node.free[key] -= times * amount
        for uuid, use in _peaks(shares).items():
            node.booked[uuid] = node.booked[uuid].plus(use, times)
        return faults

    def would_over_book(self, pod: Json) -> bool:
        """Whether charging this bound pod would over-book one of its cards."""
        node = self.nodes[pod["spec"]["nodeName"]]
        shares = _booking(pod, node)[0]
        if node.observed:
            return len(shares) + sum(use.shares for use in node.booked.values()) > len(node.usable)
        return not node.holds(shares)

    def uses(self, pod: Json) -> dict[str, CardUse]:
        """What a bound pod has of each card, at its peak."""
        return _peaks(_booking(pod, self.nodes[pod["spec"]["nodeName"]])[0])

    def room_for(self, wish: Wish) -> str | None:
        """A node that it fits."""
        return next((node.name for node in self.nodes.values() if node.room(wish)), None)


def has_ended(pod: Json) -> bool:
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def wish_of(pod: Json) -> Wish | None:
    """None if it asks in a form that is beyond this audit."""
    asked = [(limits, stages) for c, stages in _stages(pod) if (limits := _gpu_limits(c))]
    if (
        len(asked) > _MOST_CONTAINERS
        or any("nvidia" in key for key in pod["metadata"].get("annotations", {}))
        or not all(_judged(limits) for limits, _ in asked)
    ):
        return None
    selector = frozenset(pod["spec"].get("nodeSelector", {}).items())
    return Wish(tuple(_ask(*each) for each in asked), tuple(_needs(pod).items()), selector)


def _stages(pod: Json) -> list[tuple[Json, range]]:
    """When each container runs. Init containers take turns, but a sidecar stays once started."""
    inits = pod["spec"].get("initContainers", [])
    end = len(inits) + 1
    return [
        (container, range(at, end if container.get("restartPolicy") == "Always" else at + 1))
        for at, container in enumerate(inits)
    ] + [(container, range(end - 1, end)) for container in pod["spec"]["containers"]]


def _peaks(shares: Iterable[_Share]) -> dict[str, CardUse]:
    timeline: dict[str, dict[int, CardUse]] = defaultdict(lambda: defaultdict(CardUse))
    for uuid, stages, use in shares:
        for stage in stages:
            timeline[uuid][stage] = timeline[uuid][stage].plus(CardUse(*use))
    return {
        uuid: CardUse(*map(max, zip(*uses.values(), strict=True)))
        for uuid, uses in timeline.items()
    }


def _booking(pod: Json, node: NodeBook) -> tuple[list[_Share], list[str]]:
    name, faults = pod["metadata"]["name"], []
    found: list[_Share] = []
    text = pod["metadata"].get("annotations", {}).get(BOOKING, "{}")
    booking = json.loads(text)
    if node.observed:
        return _whole_cards(pod, node, booking.get("whole_cards", 0))
    for container, stages in _stages(pod):
        shares = booking.get("containers", {}).get(container["name"], [])
        uses = [_given(share, node) for share in shares]
        if None in uses:
            faults.append(f"{name} is booked on a card or a MIG position that its node lacks")
            continue
        for share, use in zip(shares, filter(None, uses), strict=True):
            if not use.slices:
                found.append((share["uuid"], stages, use))
            elif (held := (share["uuid"], _stages(pod)[-1][1], use)) not in found:
                found.append(held)  # For the pod's life. A later container may take it over.
        if (limits := _gpu_limits(container)) and _judged(limits):
            ask = _ask(limits, stages)
            places = {(share["uuid"], str(share.get("mig"))) for share in shares}
            if len(places) != ask.cards or not all(_meets(each, ask, node) for each in shares):
                faults.append(f"{name} asked for {limits} and has {shares}")
    return found, faults


def _whole_cards(pod: Json, node: NodeBook, booked: int) -> tuple[list[_Share], list[str]]:
    asks = [_ask(limits, stages) for c, stages in _stages(pod) if (limits := _gpu_limits(c))]
    stages = {stage for ask in asks for stage in ask.stages}
    wanted = max((sum(ask.cards for ask in asks if at in ask.stages) for at in stages), default=0)
    right = booked == wanted and all(ask.whole for ask in asks)
    fault = f"{pod['metadata']['name']} has {booked} whole cards, which is not what it asked for"
    cards = islice(cycle(node.usable.items()), max(booked, wanted))
    return [(uuid, range(1), _use(mib, 100)) for uuid, mib in cards], [] if right else [fault]


def _given(share: Json, node: NodeBook) -> CardUse | None:
    if "mig" in share or share["uuid"] in node.profiles:
        slot = share.get("mig", {})
        use = node.instance(share["uuid"], slot.get("profile", ""), slot.get("start", 0))
        return use and use._replace(cores=share["cores"])
    return _use(share["memory_mib"], share["cores"]) if share["uuid"] in node.usable else None


def _meets(share: Json, ask: CardAsk, node: NodeBook) -> bool:
    wanted, given = ask.on(node.usable[share["uuid"]]), _given(share, node) or CardUse()
    if ask.profile:
        return bool(share.get("mig", {}).get("profile") == ask.profile)
    if given.slices:  # A percentage is of the largest instance, which is a little short of a card.
        largest = max(row["memory_mib"] for row in node.profiles[share["uuid"]].values())
        return given.mib >= ask.on(largest).mib and given.cores >= ask.cores
    return given == wanted


def _use(mib: int, cores: int) -> CardUse:
    return CardUse(mib, cores, shares=1, exclusive=int(cores == 100))


def _gpu_limits(container: Json) -> dict[str, int]:
    limits = container.get("resources", {}).get("limits", {})
    return {
        key.removeprefix("nvidia.com/"): int(_number(text) / (2**20 if text.endswith("i") else 1))
        for key, text in limits.items()
        if "/gpu" in key or "/mig-" in key
    }


def _profile(limits: Mapping[str, int]) -> str:
    """That of a container which asks for one MIG instance, and nothing else."""
    keys = limits.keys() - {"gpu"}
    found = re.fullmatch(r"mig-(\dg\.\d+gb)", " ".join(keys))
    return found[1] if found and set(limits.values()) == {1} else ""


def _judged(limits: Mapping[str, int]) -> bool:
    return limits.keys() <= _JUDGED or bool(_profile(limits))


def _ask(limits: Mapping[str, int], stages: range) -> CardAsk:
    if profile := _profile(limits):
        return CardAsk(stages, 1, None, 100, 0, profile)
    percent = limits.get("gpumem-percentage", 100)
    whole = "gpumem" not in limits and percent == 100
    cores = limits.get("gpucores", 100 if whole else 0)
    return CardAsk(stages, limits.get("gpu", 1), limits.get("gpumem"), percent, cores)


def _needs(pod: Json) -> dict[str, int]:
    needs = {"pods": 1000}
    for key in ("cpu", "memory"):
        staged: Counter[Any] = Counter()
        for container, stages in _stages(pod):
            amount = _number(container.get("resources", {}).get("requests", {}).get(key, "0"))
            staged.update(dict.fromkeys(stages, amount))
        needs[key] = int(1000 * max(staged.values()))
    return needs


@cache
def _number(text: str) -> Fraction:
    """Exact, so that a node filled to the last millicore is not misjudged."""
    digits, letter, binary = re.findall(r"^(.*?)([mkKMGTP]?)(i?)$", text)[0]
    power = -1 if letter == "m" else " KMGTP".index(letter.upper() or " ")
    return Fraction(digits) * Fraction(1024 if binary else 1000) ** power
