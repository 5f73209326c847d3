"""A whole view that is cut off from the cluster, so that a scheduler can run on it freely."""

import copy
from collections.abc import Callable, Generator
from functools import reduce
from typing import Any

from msgspec.structs import replace

from consumers.state.copying import copied
from consumers.state.facts import NodeFacts
from consumers.state.gangs import Member
from consumers.state.ledger import Stage
from consumers.state.outbox import Outbox
from consumers.state.past_runs import PastRuns
from consumers.state.pods import GpuPod
from consumers.state.view import View

_COPIED_A_SLICE = 50

Amendment = Callable[[NodeFacts], NodeFacts]


class WhatIf(View):
    """No agent reports to it, so a pod's end shows on its node at once."""

    _amendments: tuple[Amendment, ...] = ()

    @classmethod
    def of(cls, view: View) -> Generator[None, None, "WhatIf"]:
        """The view as it is when this ends. It yields while it copies the pods and the reports."""
        memo: dict[int, Any] = {}
        with view.followed() as changes:
            originals = [*view.pods.values(), *view.agents.reports.values()]
            for at in range(0, len(originals), _COPIED_A_SLICE):
                batch = originals[at : at + _COPIED_A_SLICE]
                memo |= {id(each): copied(each, {}) for each in batch}
                yield
        nodes = map(view.agents.reports.get, changes.nodes | changes.sampled)
        for outdated in (*map(view.pods.get, changes.pods), *nodes):
            memo.pop(id(outdated), None)
        return cls._completed(view, memo)

    @classmethod
    def _completed(cls, view: View, memo: dict[int, Any]) -> "WhatIf":
        new, quotas = cls.__new__(cls), view.quotas
        memo |= {id(view): new, id(view.bookkeeper): None}
        memo[id(view.past_runs)] = PastRuns()
        memo[id(view.on_pod_change)] = bool
        for outside in (view._followers, view._kept_readers, view.ledger.listeners):
            memo[id(outside)] = type(outside)()
        # The teams' forest is built anew when it is first read.
        memo |= {id(quotas.forest): None, id(quotas.touched): set(), id(quotas.spoken_for): {}}
        for shallow in (*quotas.costs.values(), quotas._sizes):  # Their values are never edited.
            memo[id(shallow)] = copy.copy(shallow)
        memo |= {id(box): Outbox() for box in (view.decisions, view.arrivals)}
        vars(new).update({name: copied(part, memo) for name, part in vars(view).items()})
        new.ledger.listeners["quotas"] = new.quotas.charged
        return new

    def discard(self) -> None:
        """Break its cycles, as a server seldom collects garbage."""
        for part in (self.agents, self.ledger, self.residents, self.quotas, self):
            vars(part).clear()

    def facts(self, name: str) -> NodeFacts | None:
        facts = super().facts(name)
        return facts and reduce(
            lambda so_far, edit: edit(so_far), self._amendments, facts.settled()
        )

    def amend(self, edit: Amendment) -> None:
        """Every node is from now on as this gives it, which must be the same if it is repeated."""
        for name in self.names():
            if (old := self.facts(name)) and (new := edit(old)) != old:
                self._kube_nodes[name] = replace(new.kube)
                self.traits_edition += new.kube.traits != old.kube.traits
                self.residents.relabelled()
                self.upsets += 1
                self._changed(name, roomier=True)
        self._amendments += (edit,)

    def settle_nodes(self) -> None:
        """The nodes on which pods have just ended are as their agents are about to report them."""
        for name in self._lingering:
            self._changed(name, roomier=True)

    def put_pod(self, pod: GpuPod) -> None:
        """Add a waiting pod, or put this one in its place."""
        if charge := self.ledger.tentative.get(pod.uid):
            self.release(pod.uid, charge.stage)
        self.unbound[pod.uid] = pod
        self._store(pod)

    def bind(self, uid: str) -> None:
        """A pod starts in the room that is held for it."""
        charge = self.ledger.tentative[uid]
        self._charge(replace(charge, stage=Stage.BOOKED, bound_at=self.time_s))
        self._store(replace(self.pods[uid], node=charge.node))
        del self.unbound[uid]

    def resize_gang(self, name: str, size: int) -> None:
        for uid, member in list(self.gangs.members[name].items()):
            marker = replace(member.marker, terms=replace(member.marker.terms, size=size))
            if pod := self.pods.get(uid):
                pod.gang = marker
            self._put(uid, replace(member, marker=marker))
            self._pod_changed(uid)

    def _store(self, pod: GpuPod) -> None:
        self.pods[pod.uid] = pod
        self._host_seen(pod, self.now)
        if pod.gang:
            member = self.gangs.member(pod.uid) or Member(pod.gang, False, False)
            self._put(pod.uid, replace(member, bound=bool(pod.node)))
        self._pod_changed(pod.uid)
