"""Carries out a remedy on a copy of the cluster, and lets the real scheduler answer it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import TypeVar

from msgspec.structs import replace

from consumers.explain.answers import Step
from consumers.explain.changes import changed_node, changed_pod
from consumers.explain.raises import raise_bound
from consumers.placement.trial import Work, finish
from consumers.scheduler.actions import Evict
from consumers.scheduler.offers import Entry
from consumers.scheduler.ranking import FRESH_FOR_S
from consumers.scheduler.scheduler import Scheduler
from consumers.state.gangs import is_expected
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod
from consumers.state.what_if import WhatIf

T = TypeVar("T")

_ENDS_APART, _MOST_ROUNDS = 8, 16
"""Of the pods that stop, so many end one by one, and the rest together."""
_AMOUNTS = ("ask-less", "resource")


class OutOfTimeError(Exception):
    pass


class Rehearsal:
    """It plays a kube-scheduler that accepts every turn, and pods that stop when they are told."""

    def __init__(self, view: WhatIf, scheduler: Scheduler, uid: str) -> None:
        """The view and the scheduler are those of `Scheduler.fork`."""
        self.view, self.scheduler, self._uid = view, scheduler, uid
        self.may_go_on: Callable[[], bool] = lambda: True
        self.evicted: list[str] = []
        """By the scheduler, in answer to the steps."""
        self.started: list[GpuPod] = []
        self._to_end: list[str] = []
        self._unclaimed: set[str] = set()
        self._abruptly = self._raced = False

    @property
    def pod(self) -> GpuPod:
        return self.view.pods[self._uid]

    @property
    def outcome(self) -> GpuPod | None:
        """The pod as it runs or waits. None if it was evicted again, or a race decides."""
        return None if self._raced or self._uid in self.evicted else self.view.pods.get(self._uid)

    def __del__(self) -> None:
        self.view.discard()
        self.scheduler.discard()

    def again(self) -> "Rehearsal":
        other = Rehearsal(*finish(self.scheduler.fork()), self._uid)
        other.may_go_on = self.may_go_on
        return other

    def begin(self) -> None:
        """All who wait have been tried, and stand in line."""
        view, queue = self.view, self.scheduler.queue
        view.settle_nodes()
        view.unwatched.clear()
        view.unwritten.clear()
        for pod in view.unbound.values():
            pod.behind_gate = False
        self._forget_attempts(self._members())
        self.scheduler.allocator.sync(view.now)
        for uid in [uid for uid, entry in queue.entries.items() if not entry.tried]:
            queue.refused(view.unbound[uid], {}, None)
        self.scheduler.allocator.sync(view.now)
        queue.demand.catch_up()

    def play(self, steps: Sequence[Step], *, abruptly: bool = False, claims: bool = True) -> None:
        """The pods that the steps name end one by one, so that others can take each one's room.

        With `abruptly`, all that are stopping anyway end first, and the named ones all at once,
        before anybody has claimed their room. A pod is then bound before it can lose its turn,
        and others may evict before kube-scheduler has tried a changed one. Without `claims`, they
        end between two of the pod's searches for victims, so it does not claim their room.
        """
        view, self._abruptly = self.view, abruptly
        self.begin()
        if abruptly:
            self._end(view.stopping.leaving())
            self._settle()
        changed = self._changed_pods(steps)
        # A gang that is made anew has no turn until its members without GPUs are bound.
        late = changed if abruptly and self._has_heads() else []
        self._put([replace(pod, gated=True) for pod in late] or changed, tried=not abruptly)
        for step in steps:
            self._change_cluster(step)
        named = {step.pod: None for step in steps if step.kind in ("remove", "wait")}
        uids = {pod.key: uid for uid, pod in view.residents.all.items()} if named else {}
        for uid in (uids[key] for key in named if key in uids):
            self._stop(uid)
        if abruptly:
            self._end(self._to_end)
            view.ledger.listeners["races"] = self._note_race
        self._unclaimed = set(() if claims or changed else self._to_end)
        self._settle()
        if abruptly and (waiting := [pod for pod in changed if pod.uid in view.unbound]):
            self._put(waiting)
            self._settle()
        for ended in range(_MOST_ROUNDS):
            if not self._to_end:
                break
            together = abruptly or ended >= _ENDS_APART
            self._end(self._to_end[: None if together else 1])
            self._settle()
        view.ledger.listeners.pop("races", None)

    def result_of(self, work: Work[T]) -> T:
        """Run a search to its end, or until the time is up."""
        try:
            while True:
                self.check_time()
                next(work)
        except StopIteration as end:
            result: T = end.value
            return result

    def check_time(self) -> None:
        if not self.may_go_on():
            raise OutOfTimeError

    def _note_race(self, old: Charge | None, new: Charge | None) -> None:
        """Another pod has lost its turn, which it might have taken first."""
        if old and old.stage is Stage.HELD and new is None:
            self._raced |= old.uid != self._uid and not is_expected(old.uid)

    def _members(self) -> list[GpuPod]:
        """The pod, and those of its gang that wait with it."""
        gang, unbound = self.pod.gang, self.view.unbound
        uids = self.view.gangs.get(gang.gang).members if gang else [self._uid]
        return [unbound[uid] for uid in uids if uid in unbound and not is_expected(uid)]

    def _forget_attempts(self, pods: Iterable[GpuPod], *, tried: bool = True) -> None:
        for pod in pods:
            if pod.ours and not pod.gated:
                self.scheduler.queue.entries[pod.uid] = Entry(pod, pod.message, tried=tried)

    def _changed_pods(self, steps: Sequence[Step]) -> list[GpuPod]:
        """A pod that is changed has to be created again, and so goes to the end of its line."""
        view, asked = self.view, self.pod
        for_others = [step for step in steps if step.kind not in _AMOUNTS]
        changed = []
        for old in self._members():
            alike = (old.request, old.host) == (asked.request, asked.host)
            if (new := reduce(changed_pod, steps if alike else for_others, old)) != old:
                changed.append(new)
        for step in (step for step in steps if step.kind == "add-members"):
            lacking = (step.value or 0) - sum(member.gated for member in self._members())
            names = (f"{asked.name}+{number}" for number in range(lacking))
            model = reduce(changed_pod, steps, asked)
            changed += [replace(model, uid=name, name=name) for name in names]
        for pod in changed:
            pod.queued_at, pod.kept_age, pod.claim, pod.message = view.time_s, None, None, None
        return changed

    def _has_heads(self) -> bool:
        members = self.view.gangs.get(self.pod.gang.gang).members if self.pod.gang else ()
        return any(uid in self.view.heads for uid in members)

    def _put(self, pods: Sequence[GpuPod], *, tried: bool = True) -> None:
        queue = self.scheduler.queue
        for pod in pods:
            self.view.put_pod(pod)
            queue.entries.pop(pod.uid, None)
            queue.demand.content.pop(self.view.quotas.team(pod.payer), None)
        self._forget_attempts(pods, tried=tried)

    def _change_cluster(self, step: Step) -> None:
        if step.kind.startswith("raise-"):
            raise_bound(self.view.quotas, step)
        elif step.kind == "shrink-gang" and (gang := self.pod.gang):
            self.view.resize_gang(gang.gang, step.value or 0)
        elif step.node:
            self.view.amend(partial(changed_node, step=step))

    def _stop(self, uid: str) -> None:
        self.view.budgets.spend(self.view.residents.all[uid])
        self.view.pod_evicted(uid)
        self._to_end.append(uid)

    def _end(self, uids: Sequence[str]) -> None:
        for uid in uids:
            pod = self.view.pods.get(uid)
            self.view.pod_gone(uid)
            if pod and pod.controller and uid in self.evicted:
                self._replace(pod)
        self._to_end = [uid for uid in self._to_end if uid not in uids]

    def _replace(self, evicted: GpuPod) -> None:
        """As its controller would. The new pod keeps its age, and may evict in turn."""
        new = replace(evicted, uid=f"{evicted.uid}+", node="", started=False, terminating=False)
        self._put([new])

    def _settle(self) -> None:
        """Run the scheduler until it rests, with no pause before any retry."""
        view, scheduler = self.view, self.scheduler
        while True:
            view.now += FRESH_FOR_S
            scheduler.preemptor.retry_all()
            started = len(self.started)
            while self._step() and not (self._abruptly and self._bind()):
                pass
            self._bind()
            if len(self.started) == started:
                return

    def _step(self) -> bool:
        self.check_time()
        view, scheduler = self.view, self.scheduler
        if not self._unclaimed.isdisjoint(self._to_end):
            return scheduler.allocator.allocate(view.now)
        for action in (actions := scheduler.step(view.now)):
            if isinstance(action, Evict) and action.needed():
                for uid in action.victims:
                    self._stop(uid)
                self.evicted += action.victims
            scheduler.done(action, view.now)
        return bool(actions) or scheduler.busy

    def _bind(self) -> bool:
        view, plans = self.view, self.scheduler.plans
        held = [
            uid
            for uid, charge in view.ledger.tentative.items()
            if charge.stage is Stage.HELD and uid in view.unbound and uid in view.pods
        ]
        for plan in list(plans.plans.values()):
            plan.committed = True
        for uid in held:
            view.bind(uid)
            self.started.append(view.pods[uid])
        for plan in list(plans.plans.values()):
            plans.finish(plan)
        return bool(held)
