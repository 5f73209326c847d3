"""Who is in the way of a gang whose members would each fit alone."""

import asyncio
import time
from collections.abc import Container, Sequence
from typing import NamedTuple

from consumers.explain.remedies import Step, removal
from consumers.placement.domains import needs_domain
from consumers.placement.placer import Placer
from consumers.placement.preemption.scene import Scene
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod
from consumers.state.view import View
from pipeline.slices import sliced


class _AnyBound(NamedTuple):
    """Any bound pod may go, until the search has run out of time."""

    end: float

    def allows(self, victims: Sequence[Charge]) -> bool:
        return time.monotonic() < self.end and all(c.stage is Stage.BOOKED for c in victims)


async def removals_for_gang(
    view: View, placer: Placer, pod: GpuPod, held: Container[str], limit_s: float
) -> list[Step]:
    """The victim search finds them, on the nodes where no room is `held` for another job."""
    queue, evaluation = placer.queue, placer.evaluation
    members = queue.job_of(pod).pods
    if not pod.gang or needs_domain(members) or any(m.uid not in queue.entries for m in members):
        return []
    evaluation.index.catch_up()
    nodes = {}
    for member in members:
        names = evaluation.names(evaluation.curable(member, queue.reach(member)))
        nodes[member.uid] = [name for name in names if name not in held]
    everywhere = sorted({name for names in nodes.values() for name in names})
    fellows, rule = view.gangs.get(pod.gang.gang).bound, _AnyBound(time.monotonic() + limit_s)
    scene = Scene(view, members, immovable=fellows, rule=rule)
    async for name in sliced(everywhere):
        scene.add(name)
    choice = await asyncio.to_thread(scene.best, nodes, everywhere) or ()
    charges = (c for _, found in choice for c in (*found.evicted, *found.leaving))
    gone = {c.pod: c for c in charges if c.stage is Stage.BOOKED}
    return [removal(c, view.pods) for _, c in sorted(gone.items()) if c.uid in view.pods]
