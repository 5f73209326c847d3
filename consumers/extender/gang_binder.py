"""Holds each member's bind call open until all of its gang have come, and then binds them.

Kubernetes has no atomic bind. A member that waits here has passed all of the scheduler's filters
beside its siblings, and a dry run shows that no policy forbids its Binding.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from consumers.extender.wire import BindArgs
from consumers.scheduler.gang_plans import GangPlan
from consumers.scheduler.scheduler import Scheduler
from consumers.state.ledger import Stage
from consumers.state.view import View
from pipeline.assignment import Assignment
from pipeline.events import encode
from pipeline.gangs import PLAN_ANNOTATION
from pipeline.tasks import wait_at_most

_POLL_S = 0.1


class Member(NamedTuple):
    args: BindArgs
    hung_up: Callable[[], bool]
    outcome: asyncio.Future[str]


class Sender(NamedTuple):
    """The binder's steps. The two that call the API server return why they failed, or nothing."""

    term: Callable[[], int | None]
    try_out: Callable[[BindArgs, Assignment], Awaitable[str]]
    send: Callable[[BindArgs, Assignment, Mapping[str, str], int], Awaitable[str]]


class GangBinder:
    def __init__(self, view: View, scheduler: Scheduler, sender: Sender) -> None:
        self._view = view
        self._scheduler = scheduler
        self._sender = sender
        self._waiting: dict[GangPlan, dict[str, Member]] = {}
        self._complete: dict[GangPlan, asyncio.Event] = {}
        self.tasks: set[asyncio.Task[None]] = set()
        """One for each plan, so the ledger bounds this."""

    async def wait(self, plan: GangPlan, args: BindArgs, hung_up: Callable[[], bool]) -> str:
        """Returns why the member was not bound, or nothing."""
        if plan.nodes[args.uid] != args.node:
            return "its gang's plan has another node for it"
        if plan not in self._waiting:
            self._waiting[plan], self._complete[plan] = {}, asyncio.Event()
            self.tasks.add(task := asyncio.create_task(self._assemble(plan)))
            task.add_done_callback(self.tasks.discard)
        self.leave(plan, args.uid)
        member = Member(args, hung_up, asyncio.get_running_loop().create_future())
        self._waiting[plan][args.uid] = member
        plan.passed.add(args.uid)
        if plan.awaited <= self._waiting[plan].keys():
            self._complete[plan].set()
        return await asyncio.shield(member.outcome)

    def leave(self, plan: GangPlan, uid: str) -> None:
        """The scheduler has given up on this call, and no longer keeps the member's CPU."""
        if not plan.committed and (member := self._waiting.get(plan, {}).pop(uid, None)):
            plan.passed.discard(uid)
            member.outcome.set_result("the scheduler gave up on this bind")

    def abort_all(self, cause: str) -> None:
        for plan in self._waiting:
            if not plan.committed:
                self._scheduler.plans.abort(plan, cause)

    async def _assemble(self, plan: GangPlan) -> None:
        members, gangs = self._waiting[plan], self._scheduler.plans
        try:
            while not plan.failure:
                for uid in [uid for uid, member in members.items() if member.hung_up()]:
                    self.leave(plan, uid)
                if plan.awaited <= members.keys():
                    await self._commit(plan, [members[uid] for uid in sorted(plan.awaited)])
                    break
                self._complete[plan].clear()
                await wait_at_most(_POLL_S, self._complete[plan].wait())
                self._scheduler.allocator.sync(time.monotonic())
        finally:
            gangs.abort(plan, "the server could not go on")  # Unless it has ended already.
            del self._complete[plan]
            for uid, member in self._waiting.pop(plan).items():
                if not member.outcome.done():
                    if uid not in plan.sent and plan.committed:
                        self._view.release(uid, Stage.BINDING)
                    member.outcome.set_result(
                        f"its gang was not bound: {plan.failure or 'try again'}"
                    )

    async def _commit(self, plan: GangPlan, members: list[Member]) -> None:
        gangs, sender = self._scheduler.plans, self._sender
        if (term := sender.term()) is None:
            return gangs.abort(plan, "this server is no longer the leader")
        cards = self._scheduler.placer.begin_gang_bind(plan, now=time.monotonic())
        if isinstance(cards, str):
            return None

        async def send(member: Member, annotations: Mapping[str, str]) -> str:
            plan.sent.add(member.args.uid)
            error = await sender.send(member.args, cards[member.args.uid], annotations, term)
            member.outcome.set_result(error)
            return error

        trials = (sender.try_out(member.args, cards[member.args.uid]) for member in members)
        error = next(filter(None, await asyncio.gather(*trials)), "")
        # The first Binding carries the plan, so that any later leader can finish it.
        if not error:
            error = await send(members[0], {PLAN_ANNOTATION: encode(plan.nodes).decode()})
        if error and not await self._landed(plan, members[0].args.uid):
            return gangs.abort(plan, error, pause_from=time.monotonic())
        await asyncio.gather(*(send(member, {}) for member in members[1:]))
        return gangs.finish(plan)

    async def _landed(self, plan: GangPlan, uid: str) -> bool:
        """While the first Binding is in doubt, the others keep their room and are not sent."""
        while uid in plan.sent and not plan.failure and (charge := self._view.ledger.get(uid)):
            if charge.stage is not Stage.BINDING:
                return charge.stage is Stage.BOOKED
            await asyncio.sleep(_POLL_S)
        return False
