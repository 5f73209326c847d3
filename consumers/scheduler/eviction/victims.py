"""What holds for every eviction: a gang goes whole, and disruption budgets are kept."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from consumers.state.gangs import Gang
from consumers.state.ledger import Charge
from consumers.state.pods import plain_charge
from consumers.state.view import View


class _RunningGang(NamedTuple):
    members: list[str]
    gang: Gang


class Victims:
    """It counts each gang once, so make a new one for each decision."""

    def __init__(self, view: View, *, heads_stay: bool = False) -> None:
        """With `heads_stay`, a gang's members without GPUs are not taken along."""
        self._view = view
        self._heads_stay = heads_stay
        self._gangs: dict[str, _RunningGang] = {}

    def whole(self, uids: Iterable[str]) -> list[str]:
        """These pods, with the rest of each gang that they would take below its size.

        Gangs come first, and in each the given members come last. A drain that is cut short
        thus still finds the gang on its cards.
        """
        by_gang: dict[str | None, dict[str, None]] = {}
        for uid in uids:
            by_gang.setdefault(self._view.gangs.name_of(uid), {})[uid] = None
        found: list[str] = []
        for name, lost in by_gang.items():
            if name is not None:
                members, gang = self._gang(name)
                if gang.breaks_without(lost):
                    found += (uid for uid in members if uid not in lost)
                found += lost
        return [*found, *by_gang.get(None, ())]

    def budgets_against(self, uids: Iterable[str]) -> list[str]:
        """The names of disruption budgets that would not let all of them go."""
        return self._view.budgets.blocking(filter(None, map(self._view.resident, uids)))

    def static(self, uids: Collection[str]) -> bool:
        """Whether one of them would stay, as the kubelet runs it from a file."""
        pods = (self._view.pods.get(uid) or self._view.heads.get(uid) for uid in uids)
        return any(pod and pod.static for pod in pods)

    def marked(self, uids: Collection[str]) -> bool:
        """Whether one of them has a do-not-evict mark that holds."""
        view, seat = self._view, self._view.quotas.seat
        pods = filter(None, (view.pods.get(uid) or view.heads.get(uid) for uid in uids))
        for payer, name in {(p.payer, view.gangs.name_of(p.uid)) for p in pods if p.payer.keep}:
            members = self.charges(self._gang(name).members) if name else ()
            if view.quotas.protected(payer, (c for c in members if not seat(c.payer).marked)):
                return True
        return False

    def charges(self, uids: Iterable[str]) -> list[Charge]:
        """What each takes of its node. Those that have ended are left out."""
        view = self._view
        found = ((uid, view.resident(uid)) for uid in uids)
        return [view.ledger.get(uid) or plain_charge(uid, pod) for uid, pod in found if pod]

    def _gang(self, name: str) -> _RunningGang:
        if name not in self._gangs:
            gang = self._view.gangs.get(name)
            bound = gang.bound
            stay = self._heads_stay or any(gang.members[uid].marker.heads_stay for uid in bound)
            members = [uid for uid in bound if not stay or uid in self._view.pods]
            self._gangs[name] = _RunningGang(members, gang)
        return self._gangs[name]
