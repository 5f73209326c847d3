"""Where pods may run: kube-scheduler's filters, the cards' arithmetic, and every arrangement."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple

from benchmarks.judge.case import H100, USABLE_MIB, Case, Node
from benchmarks.judge.pods import Ask, Pod, Term, amount
from benchmarks.judge.record import Share


class Profile(NamedTuple):
    mib: int
    slices: int
    starts: tuple[int, ...]


# An H100's, from the smallest up. With these, memory slices run out before compute slices do.
PROFILES = {
    "1g.10gb": Profile(9984, 1, (0, 1, 2, 3, 4, 5, 6)),
    "2g.20gb": Profile(20096, 2, (0, 2, 4)),
    "3g.40gb": Profile(40448, 4, (0, 4)),
    "4g.40gb": Profile(40448, 4, (0,)),
    "7g.80gb": Profile(USABLE_MIB[H100], 8, (0,)),
}
_MOST_TRIES = 60_000


class TooHardError(Exception):
    """A search has used up its tries, so its question stays open."""


class Placed(NamedTuple):
    pod: Pod
    node: str
    shares: tuple[Share, ...]
    stopping_since: float | None = None

    @property
    def stopping(self) -> bool:
        return self.stopping_since is not None


class Site:
    """What never changes in a case: its nodes and volumes."""

    def __init__(self, case: Case) -> None:
        self.nodes = {node.name: node for node in case.nodes}
        self._allocatable = {
            node.name: {name: amount(text) for name, text in node.allocatable.items()}
            for node in case.nodes
        }
        volumes = {v["metadata"]["name"]: v["spec"] for v in case.of_kind("PersistentVolume")}
        self._reach: dict[str, set[str]] = {}
        for claim in case.of_kind("PersistentVolumeClaim"):
            required = volumes[claim["spec"]["volumeName"]]["nodeAffinity"]["required"]
            (where,) = required["nodeSelectorTerms"][0]["matchExpressions"]
            reached = {n.name for n in case.nodes if n.labels[where["key"]] in where["values"]}
            self._reach[claim["metadata"]["name"]] = reached
        self._tries = 0

    def new_question(self) -> None:
        self._tries = 0

    def obstacle(self, pod: Pod, node: Node, placed: Sequence[Placed]) -> str:
        """What keeps the pod off the node, cards apart, in whatever order the pods came."""
        if not selects(pod, node):
            return "its node selector"
        if node.taint and node.taint not in pod.tolerated:
            return "a taint"
        if any(node.name not in self._reach[claim] for claim in pod.claims):
            return "its volume"
        here = [each.pod for each in placed if each.node == node.name]
        for name, wanted in pod.requests.items():
            used = sum(other.requests.get(name, 0) for other in here)
            if used + wanted > self._allocatable[node.name].get(name, 0):
                return f"the node's {name}"
        if pod.ports and any(pod.ports & other.ports for other in here):
            return "a host port"
        for each in placed:
            if (pod.apart or each.pod.apart) and any(
                self._together(term, node, each) for term in repelling(pod, each.pod)
            ):
                return "anti-affinity"
        return ""

    def has_company(self, pod: Pod, node: Node, placed: Sequence[Placed]) -> bool:
        """Required affinity. The first pod of a group that attracts itself may go anywhere."""
        if not pod.near:
            return True
        anchors = [each for each in placed if attracts(pod, each.pod)]
        if not anchors:
            return attracts(pod, pod)
        return all(any(self._together(term, node, each) for each in anchors) for term in pod.near)

    def is_spread(self, pod: Pod, node: Node, placed: Sequence[Placed]) -> bool:
        """Hard spread counts the nodes that the pod selects, even tainted, and no stopping pod."""
        for term in pod.spread:
            domains = {
                n.name: n.labels[term.topology] for n in self.nodes.values() if selects(pod, n)
            }
            counts = dict.fromkeys(domains.values(), 0)
            for each in placed:
                if each.node in domains and not each.stopping and term.matches(each.pod):
                    counts[domains[each.node]] += 1
            skew = counts[domains[node.name]] + term.matches(pod) - min(counts.values())
            if skew > term.max_skew:
                return False
        return True

    def in_order(self, pod: Pod, node: Node, placed: Sequence[Placed]) -> bool:
        """The two filters that depend on which pods came first."""
        return self.has_company(pod, node, placed) and self.is_spread(pod, node, placed)

    def _together(self, term: Term, node: Node, other: Placed) -> bool:
        return node.labels[term.topology] == self.nodes[other.node].labels[term.topology]

    def fits(self, pods: Sequence[Pod], placed: Sequence[Placed], *, loosely: bool = False) -> bool:
        return next(self.arrangements(pods, placed, loosely=loosely), None) is not None

    def arrangements(
        self, pods: Sequence[Pod], placed: Sequence[Placed], *, loosely: bool = False
    ) -> Iterator[tuple[Placed, ...]]:
        """Each way to add all of these pods. `loosely` leaves out affinity and spread."""
        seen: set[frozenset[tuple[str, str, tuple[Share, ...], int]]] = set()
        any_order = not loosely and any(pod.near or pod.spread for pod in pods)

        def extend(left: list[Pod], added: tuple[Placed, ...]) -> Iterator[tuple[Placed, ...]]:
            parts = [(each.pod.shape, each.node, each.shares) for each in added]
            if (state := frozenset((*part, parts.count(part)) for part in parts)) in seen:
                return
            seen.add(state)
            if not left:
                yield added
                return
            present = [*placed, *added]
            for pod in {p.shape: p for p in left}.values() if any_order else left[:1]:
                rest = [other for other in left if other is not pod]
                for option in self._options(pod, present, loosely):
                    yield from extend(rest, (*added, option))

        return extend(sorted(pods, key=lambda pod: (pod.ask.whole, pod.ask))[::-1], ())

    def _options(self, pod: Pod, placed: Sequence[Placed], loosely: bool) -> Iterator[Placed]:
        self._tries += 1
        if self._tries > _MOST_TRIES:
            raise TooHardError
        for node in self.nodes.values():
            if not self.obstacle(pod, node, placed) and (
                loosely or self.in_order(pod, node, placed)
            ):
                for shares in _card_choices(pod.ask, node, loads(node, placed)):
                    yield Placed(pod, node.name, shares)


def selects(pod: Pod, node: Node) -> bool:
    return pod.selector.items() <= node.labels.items()


def attracts(pod: Pod, other: Pod) -> bool:
    return bool(pod.near) and all(term.matches(other) for term in pod.near)


def repelling(pod: Pod, other: Pod) -> list[Term]:
    """Anti-affinity binds in both directions."""
    return [t for t in pod.apart if t.matches(other)] + [t for t in other.apart if t.matches(pod)]


def loads(node: Node, placed: Sequence[Placed]) -> list[list[Share]]:
    cards: list[list[Share]] = [[] for _ in range(node.cards)]
    for each in placed:
        if each.node == node.name:
            for share in each.shares:
                cards[share.card].append(share)
    return cards


def whole_card(node: Node, card: int) -> Share:
    if card < node.mig_cards:
        return Share(card, PROFILES["7g.80gb"].mib, 100, "7g.80gb")
    return Share(card, USABLE_MIB[node.model], 100)


def shares_on(ask: Ask, node: Node, card: int, load: Sequence[Share]) -> list[Share]:
    """Each share that this card could give, beside those that it has given."""
    if ask.model not in node.model:
        return []
    if card < node.mig_cards:
        if ask.whole:
            return []
        name = ask.profile or next(name for name, p in PROFILES.items() if p.mib >= ask.mib)
        taken = {at for share in load for at in _slices(share.profile, share.start)}
        starts = [at for at in PROFILES[name].starts if taken.isdisjoint(_slices(name, at))]
        return [Share(card, PROFILES[name].mib, 0, name, start) for start in starts]
    if ask.profile:
        return []
    share = whole_card(node, card) if ask.whole else Share(card, ask.mib, ask.cores)
    mib, cores = sum(s.mib for s in (share, *load)), sum(s.cores for s in (share, *load))
    return [share] if mib <= USABLE_MIB[node.model] and cores <= 100 else []


def _slices(profile: str, start: int) -> range:
    return range(start, start + PROFILES[profile].slices)


def _card_choices(ask: Ask, node: Node, cards: list[list[Share]]) -> Iterator[tuple[Share, ...]]:
    """Cards with like loads are interchangeable, so only the first of them are tried."""
    options = {
        at: found for at, load in enumerate(cards) if (found := shares_on(ask, node, at, load))
    }
    kinds = {at: (at < node.mig_cards, *sorted(s[1:] for s in cards[at])) for at in options}
    for chosen in distinct_choices(kinds, ask.cards):
        yield from product(*(options[at] for at in chosen))


def distinct_choices(kinds: dict[int, tuple[object, ...]], count: int) -> Iterator[tuple[int, ...]]:
    """The ways to choose so many cards, where two cards of one kind are as good as each other."""
    seen = set()
    first = {kind: at for at, kind in kinds.items()}
    if len(first) == 1:
        yield from [tuple(kinds)[:count]] if len(kinds) >= count else []
        return
    for chosen in combinations(kinds, count):
        if (signature := tuple(sorted(first[kinds[at]] for at in chosen))) not in seen:
            seen.add(signature)
            yield chosen
