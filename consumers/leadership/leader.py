"""A server's life in an election: stand by, take over, lead, and hand over."""

import asyncio
import logging
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from consumers.feed import pod_watcher
from consumers.leadership.fence import fence
from consumers.leadership.lease import Lease
from consumers.metrics import Metrics
from consumers.scheduler.scheduler import Scheduler
from consumers.state.view import View
from pipeline.events import MalformedError
from pipeline.kube.client import ApiError, KubeClient
from pipeline.tasks import Loop, Outage, until_first

log = logging.getLogger(__name__)

_CATCH_UP_S = 2.0
"""A bus that is not read to its end by then is down, and the last view has to do."""
_GIVE_WAY_S = 2.0


@dataclass(eq=False)
class Leader:
    lease: Lease
    view: View
    scheduler: Scheduler
    client: KubeClient
    metrics: Metrics
    bind_deadline_s: float
    _terms: int = field(default=0, init=False)
    _leading: bool = field(default=False, init=False)

    def term(self) -> int | None:
        """The number of this term as leader, or None unless a bind sent now would end in it."""
        safe = time.monotonic() + self.bind_deadline_s < self.lease.held_until
        return self._terms if self._leading and safe else None

    @property
    def loading(self) -> bool:
        return not self.view.ready

    async def run(self, duties: Loop, wind_up: Callable[[], Awaitable[None]]) -> None:
        """Run `duties` during each term. If cancelled as the leader, wind up and hand over."""
        try:
            while True:
                self._step_down()
                await until_first(self._campaign(), self._drop_decisions())
                if await until_first(
                    self.lease.keep(), self._lead(duties), self._until_bus_is_lost()
                ):
                    log.warning("cannot read the bus; offering the lead to a server that can")
                    await self._hand_over(wind_up)
                    self._step_down()
                    await asyncio.sleep(_GIVE_WAY_S)
                else:
                    log.warning("lost the Lease; standing by")
        finally:
            await self._hand_over(wind_up)

    async def _hand_over(self, wind_up: Callable[[], Awaitable[None]]) -> None:
        leading, self._leading = self._leading, False
        if leading:
            await wind_up()
        await self.lease.release()

    async def _until_bus_is_lost(self) -> None:
        """Return once the bus has been readable, and then unreadable for too long.

        So a server that took over in an outage keeps the lead, and does not pass it round.
        """
        agents, limit_s = self.view.agents, self.view.settings.bus_outage_s / 5
        while agents.blind_for >= limit_s / 2:
            await asyncio.sleep(0.2)
        while agents.blind_for < limit_s:
            await asyncio.sleep(0.2)

    def _step_down(self) -> None:
        self._leading = False
        self.metrics.leader.set(0)
        self.scheduler.stand_by()

    async def _campaign(self) -> None:
        """Wait until the view is loaded, and then acquire the Lease."""
        await until_first(self._loaded(), self.lease.follow())
        await self.lease.acquire()

    async def _loaded(self) -> None:
        while not self.view.ready:
            await asyncio.sleep(0.05)

    async def _drop_decisions(self) -> None:
        """A standby notes the same health changes as the leader, which publishes them.

        It keeps each until the leader has outlived it, since a Lease outlasts a leader's crash.
        """
        while True:
            noted = self.view.decisions.take(sys.maxsize)
            try:
                await asyncio.sleep(1)
                await self.lease.renewed_by_leader()
            except asyncio.CancelledError:
                self.view.decisions.put_back(noted)
                raise

    async def _lead(self, duties: Loop) -> None:
        await self._catch_up()
        self.scheduler.take_over()
        self._terms += 1
        self._leading = True
        self.metrics.leader.set(1)
        self.metrics.takeovers.inc()
        log.info("leading as %s", self.lease.identity)
        await duties()

    async def _catch_up(self) -> None:
        await self.lease.until_alone()
        outage = Outage(log, "taking over")
        while True:
            try:
                await fence(self.client)
                await pod_watcher(self.client, self.view).list_once()
                break
            except (ApiError, MalformedError) as error:
                outage.failed(str(error))
                await asyncio.sleep(1)
        deadline = time.monotonic() + _CATCH_UP_S
        while self.view.agents.blind_for and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
