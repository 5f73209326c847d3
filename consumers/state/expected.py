"""Stand-ins for the members that an operator makes only once a gang's first pods run.

They wait and are placed like any member, so a leader starts only where its whole group fits. Each
then holds its room until the real pod comes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from consumers.state.gangs import EXPECTED, Gangs
from consumers.state.pods import GpuPod, summarize
from pipeline.events import decode
from pipeline.gangs import Said, labels_after
from pipeline.kube.objects import Pod
from pipeline.manifests import GpushareUnit
from pipeline.membership import later_members, membership_of

EXPECTED_FOR_S = 1800.0
"""From the start of the first pods. A model server's leader may take long to be ready."""

Slot = tuple[str, str]


class Expectation:
    """Of one gang."""

    def __init__(self, gangs: Gangs, unit: GpushareUnit) -> None:
        self._gangs, self._unit = gangs, unit
        self.stand_ins: dict[Slot, list[GpuPod]] = {}
        self.basis: object = None
        """What the stand-ins were made from."""
        self.until = math.inf
        """In seconds since 1970."""
        self._met: set[Slot] = set()
        """Their pods have all been there, so one that is missing now has ended."""
        self._leaders: set[str] = set()

    def wanted(
        self, leaders: Sequence[GpuPod], members: Sequence[GpuPod]
    ) -> Iterator[tuple[Slot, int, Callable[[int], GpuPod]]]:
        """For each slot, how many stand-ins it needs now, and a way to make the nth."""
        if any(not pod.node and pod.uid not in self._leaders for pod in leaders):
            self._met.clear()
        self._leaders, said = {pod.uid for pod in leaders}, leaders[0].said
        if not (said and (workload := self._gangs.workload_of(said))):
            return
        there = Counter(pod.gang.slot for pod in members if pod.gang)
        first_of = {(p.role, p.index): pod for pod in leaders if (p := pod.said and pod.said.post)}
        for follower, template, count in later_members(said, workload):
            assert follower.post is not None
            if there[slot := (follower.post.role, follower.post.index)] >= count:
                self._met |= {slot} if all(pod.node for pod in leaders) else set()
            elif slot not in self._met:
                leader = first_of.get(slot, leaders[0])
                yield slot, count - there[slot], partial(self._make, leader, follower, template)

    def _make(self, leader: GpuPod, said: Said, template: Pod, number: int) -> GpuPod:
        membership = membership_of(said, self._gangs.group_of(said), self._gangs.workload_of(said))
        assert leader.gang is not None
        assert membership is not None
        assert said.post is not None
        # The webhooks give a group's pods the same tolerations, ours among them.
        given = decode(leader.rules, dict[str, Any]).get("tolerations", ())
        tolerations = (*template.spec.tolerations, *given)
        spec = replace(template.spec, tolerations=tolerations, scheduling_gates=())
        name = f"{template.metadata.name}-{said.post.index}-{number}"
        pod = summarize(replace(template, spec=spec), self._unit)
        labels = labels_after(leader.labels or {}, said.namespace, said.post)
        return replace(
            pod,
            request=pod.request or leader.request,  # A template does not show what its claims ask.
            uid=f"{EXPECTED}{leader.gang.gang}/{name}",
            name=f"{name} (to come)",
            gang=replace(membership, gang=leader.gang.gang),
            said=None,
            labels=(template.metadata.labels or {}) | labels,
            ours=True,
            queued_at=leader.queued_at,
            kept_age=leader.kept_age,
            priority=leader.priority,
            may_preempt=leader.may_preempt,
            payer=leader.payer,
            person=leader.person,
            controller=leader.controller,
        )
