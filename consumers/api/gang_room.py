"""Who is in the way of a gang whose members would each fit alone."""

import asyncio
import contextlib
from collections.abc import Sequence

from consumers.explain.remedies import Step, removal
from consumers.placement.domains import needs_domain
from consumers.placement.evaluation import Earmarked
from consumers.scheduler.eviction.rules import VictimRule
from consumers.scheduler.eviction.search import Search
from consumers.scheduler.scheduler import Scheduler
from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod
from pipeline.slices import result_of


class _AnyPod(VictimRule):
    takes_plain_pods = True

    def allows(self, victims: Sequence[Charge]) -> bool:
        return True


async def removals_for_gang(
    scheduler: Scheduler, pod: GpuPod, held: Earmarked, limit_s: float
) -> list[Step]:
    """The victim search finds them, outside the room that is `held` for other jobs."""
    view, queue = scheduler.view, scheduler.queue
    members = queue.job_of(pod).pods
    if not pod.gang or needs_domain(members) or any(m.uid not in queue.entries for m in members):
        return []
    scheduler.evaluation.index.catch_up()
    rows, choice = {member.uid: queue.reach(member) for member in members}, None
    search = Search(view, scheduler.evaluation, members, _AnyPod(), held=held, keep_budgets=False)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limit_s):
            choice = await result_of(search.run(lambda member: rows[member.uid]))
    gone = sorted((*choice.victims, *choice.leaving) if choice else (), key=lambda c: c.pod)
    return [removal(charge, view.residents) for charge in gone if view.resident(charge.uid)]
