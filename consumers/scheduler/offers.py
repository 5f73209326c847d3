"""What kube-scheduler's tries of a pod show, beyond what gpubus models.

This is the one place that learns from its offers, its proposals and its message. A node that it
leaves out, though our model passes it, is refused for a reason that we do not know.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

import numpy as np
from cachetools import LRUCache

from consumers.placement.domains import Domains
from consumers.placement.evaluation import Evaluation
from consumers.placement.fit.card import FITS
from consumers.placement.index import NO_ROW, Ints
from consumers.state.pods import GpuPod, reached_us
from consumers.state.view import View

_NO_NODE_FITS = "nodes are available"
_BEFORE_ANY_NODE = re.compile(_NO_NODE_FITS + r": \D")
"""A reason that no count of nodes precedes is about the pod alone, such as a missing claim."""
_DECLINED_KEPT, _PROPOSED_KEPT = 256, 32
_NOWHERE: Ints = np.zeros(0, np.int64)

Rows = bytes
"""Rows of the index, a bit for each."""


@dataclass(slots=True)
class Entry:
    """A waiting pod."""

    pod: GpuPod
    message: str | None = None
    """The last of kube-scheduler's messages that has been read."""
    tried: bool = False
    """kube-scheduler has tried it, so it does not come again unless it is woken."""
    told: bool = False
    """A notice has been sent to it behind the gate, which the watch may not show yet."""
    look: int = 0
    """The number of the next look that `Notices` takes at it."""
    probed: bool = False
    """kube-scheduler's last call had only an outdated nominee, so its next has all nodes."""
    stopped: bool = False
    """kube-scheduler refuses it before it looks at any node."""
    offered: Rows = b""
    """At its last try."""
    unexplained: Rows = b""
    """Left out at its last try, although our model passed them."""
    declined: frozenset[str] = frozenset()
    """Nodes that it had room on, and was not offered. They stay so until they are offered."""
    proposed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The victims that kube-scheduler would choose, by node."""
    asleep: bool = False
    """Out of line until it is refused again: it has passed, or let its turn go by."""
    turn: tuple[float, str] | None = None
    """Until when room is reserved for it, and on which node."""
    missed: bool = False
    """One filter call has lacked the node that is held for it. It may have left before the hold."""
    has_evicted: bool = False
    deaf: bool = False
    """Only its victims' anti-affinity kept it from a node. Up to Kubernetes 1.34, kube-scheduler
    then misses both their end and our edit, and tries it again only at its next sweep."""
    barred_until: float = -np.inf
    """It evicts nobody before this time."""
    budget_blocks: bool = False
    """It is owed quota, and only a disruption budget kept its last search from finding victims."""

    @property
    def comes_by_itself(self) -> bool:
        """kube-scheduler is about to try it for the first time."""
        return not (self.tried or self.pod.behind_gate)

    @property
    def ruled_out(self) -> tuple[bool, Rows, frozenset[str]]:
        """Equal for like pods that have the same reach."""
        return self.stopped, self.unexplained, self.declined


class Offers:
    def __init__(self, view: View, evaluation: Evaluation, domains: Domains) -> None:
        self._domains = domains
        self._view = view
        self._evaluation = evaluation
        self._all = (-1, _NOWHERE, b"")
        self._unexplained: LRUCache[object, Rows] = LRUCache(64)

    def heard_offer(self, entry: Entry, offered: Rows) -> bool:
        """Says whether the pod's reach has changed."""
        before = entry.ruled_out
        entry.offered, entry.stopped = offered, False
        entry.deaf &= not offered
        entry.unexplained = self._left_out(entry.pod, offered)
        if entry.declined:
            entry.declined -= set(self._evaluation.names(_unpacked(offered)))
        return entry.ruled_out != before

    def heard_message(self, entry: Entry) -> bool:
        """Says whether the pod's condition shows a new try, in which no node was left for us."""
        text, known = None if entry.pod.told else entry.pod.message, entry.message
        entry.message, entry.tried = text, entry.tried or text is not None
        if text and text != known and _NO_NODE_FITS in text and not reached_us(text):
            self._evaluation.index.catch_up()
            self.heard_offer(entry, b"")
            entry.stopped, entry.asleep = bool(_BEFORE_ANY_NODE.search(text)), False
            return True
        return False

    def heard_proposal(self, entry: Entry, victims: Mapping[str, Sequence[str]]) -> None:
        entry.proposed = dict(islice(victims.items(), _PROPOSED_KEPT))

    def decline(self, entry: Entry, nodes: Sequence[str]) -> None:
        entry.declined = frozenset([*nodes, *sorted(entry.declined)][:_DECLINED_KEPT])
        entry.missed = False

    def refuses(self, entry: Entry, node: str) -> bool:
        """Whether kube-scheduler is known not to take this node for the pod."""
        if entry.stopped or node in entry.declined or not entry.unexplained:
            return entry.stopped or node in entry.declined
        return bool(
            np.isin(self._evaluation.index.rows_of([node]), _unpacked(entry.unexplained)).any()
        )

    def reach(self, entry: Entry) -> Ints:
        """The rows that are not known to be refused for a reason that we cannot see."""
        if entry.stopped:
            return _NOWHERE
        rows = self._everywhere()[0]
        if entry.unexplained or entry.declined:
            declined = self._evaluation.index.rows_of(entry.declined)
            rows = np.setdiff1d(rows, np.concatenate([_unpacked(entry.unexplained), declined]))
        return rows

    def sure_reach(self, entry: Entry, *, with_proposed: bool) -> Ints:
        """Once our model has missed something, only the rows that kube-scheduler has accepted."""
        reach, rows_of = self.reach(entry), self._evaluation.index.rows_of
        # A node that our model now refuses too may only have changed before we heard of it.
        if not (entry.declined or len(self._passing(entry.pod, _unpacked(entry.unexplained)))):
            return self._everywhere()[0] if entry.unexplained and not entry.stopped else reach
        proposed = rows_of(entry.proposed if with_proposed else ())
        return np.intersect1d(reach, np.union1d(_unpacked(entry.offered), proposed))

    def _everywhere(self) -> tuple[Ints, Rows]:
        index = self._evaluation.index
        if self._all[0] != index.roster:
            self._all = index.roster, (rows := index.occupied()), packed(rows)
        return self._all[1:]

    def _left_out(self, pod: GpuPod, offered: Rows) -> Rows:
        view, evaluation, (rows, everywhere) = self._view, self._evaluation, self._everywhere()
        # Our promises to other pods may open nodes to this one that kube-scheduler sees as closed.
        if offered == everywhere or (pod.constraints.order_matters and view.ledger.tentative):
            return b""
        if (bounds := self._domains.bounds(pod)) is not None:  # We leave out the others ourselves.
            rows = bounds
        own = (pod.uid in view.ledger.tentative or bounds is not None) and pod.uid
        moment = evaluation.index.changes, evaluation.epoch, view.residents.changes
        key = evaluation.shape(pod), offered, own, moment
        if (found := self._unexplained.get(key)) is None:
            passing = self._passing(pod, np.setdiff1d(rows, _unpacked(offered), assume_unique=True))
            found = self._unexplained[key] = packed(passing)
        return found

    def _passing(self, pod: GpuPod, rows: Ints) -> Ints:
        """Those that our model of kube-scheduler's filters passes."""
        evaluation = self._evaluation
        passes = evaluation.before_cards(pod, rows) == FITS
        if pod.request and (nodes := self._view.dra.nodes):  # There it counts the cards itself.
            by_driver = np.isin(rows, evaluation.index.rows_of(nodes))
            passes[by_driver] &= evaluation.cards.verdicts(pod.request, rows[by_driver]) == FITS
        if own := self._view.ledger.tentative.get(pod.uid):  # It is not in its own way.
            node = evaluation.cluster.node(own.node)
            fits = not pod.host.exceeds(node.spare + own.host)
            fits = fits and not evaluation.census(pod).refusal(pod, own.node)
            passes[np.isin(rows, evaluation.index.rows_of([own.node]))] = fits
        return rows.compress(passes)


def packed(rows: Ints) -> Rows:
    flags = np.zeros(rows.max(initial=NO_ROW) + 1, np.bool_)
    flags[rows], flags[NO_ROW] = True, False
    return np.packbits(flags).tobytes().rstrip(b"\0")


@lru_cache(maxsize=32)
def _unpacked(bits: Rows) -> Ints:
    rows = np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))
    rows.flags.writeable = False
    return rows
