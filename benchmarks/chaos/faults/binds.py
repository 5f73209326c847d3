"""Faults of Binding calls in flight."""

import asyncio
import contextlib
import random
import time
from collections.abc import Iterator
from http import HTTPStatus

from benchmarks.audit import Json
from benchmarks.chaos.cluster import Server
from benchmarks.chaos.faults.scene import Bites, Scene, once
from benchmarks.chaos.member import HANG_S, eventually
from benchmarks.chaos.wire import Call, Reply

_RIVALS_S = 10
"""How long late Bindings wait for a rival to get the room of one: the scheduler's backoff."""


class _Hold:
    """A trap that keeps Bindings back, whether or not their sender still waits."""

    def __init__(self, scene: Scene, sender: Server | None = None) -> None:
        self.held = self.dangerous = 0
        self.statuses: list[int | None] = []
        self._scene = scene
        self._sender = sender
        self._late = asyncio.Event()

    async def __call__(self, bind: Call) -> Reply | None:
        if self._sender and bind.sender != self._sender.name:
            return await bind.deliver()
        self.held += 1
        await asyncio.wait_for(self._late.wait(), 2 * HANG_S)
        deadline = time.monotonic() + _RIVALS_S
        while not (dangerous := self._would_over_book(bind)):
            if self.dangerous or not self._unbound(bind) or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.05)
        self.dangerous += dangerous
        reply = await bind.deliver()
        self.statuses.append(reply.status if reply else None)
        return reply

    async def release(self) -> Bites:
        self._late.set()
        await once(lambda: len(self.statuses) == self.held, "the held Bindings to be answered")
        return {
            "binds held": self.held,
            "would have over-booked": self.dangerous,
            "refused": self.statuses.count(HTTPStatus.CONFLICT),
        }

    def _unbound(self, bind: Call) -> Json | None:
        pod = self._scene.auditor.pods.get(bind.body["metadata"]["name"])
        return None if pod is None or pod["spec"].get("nodeName") else pod

    def _would_over_book(self, bind: Call) -> bool:
        if (pod := self._unbound(bind)) is None:
            return False
        spec = pod["spec"] | {"nodeName": bind.body["target"]["name"]}
        landed = {"metadata": bind.body["metadata"], "spec": spec}
        return self._scene.auditor.books.would_over_book(landed)


async def pause_leader_in_bind(scene: Scene, _: random.Random) -> Bites:
    """The leader freezes with Bindings on the wire, and they arrive after the take-over.

    The scheduler's calls for those pods are left hanging, so that it does not touch the pods
    again. Nothing but the fence then stands in the Bindings' way.
    """
    cluster = scene.cluster
    while True:
        leader, standby = await cluster.roles()
        hold = _Hold(scene, leader)
        with cluster.wire.trapping(hold), _barred(standby):
            if await _catches(hold, within_s=5):
                with scene.timeline.in_force("servers"):
                    await asyncio.sleep(scene.settings.bind_deadline_s / 2)
                break
    with scene.timeline.in_force("servers"), leader.paused(), _barred(leader):
        await eventually(lambda: standby.metric("leader"), "the standby to lead")
        bites = await hold.release()
    if landed := hold.statuses.count(HTTPStatus.CREATED):
        scene.mishaps.append(f"{landed} Binding(s) of {leader.name} landed after the take-over")
    return bites


async def delay_binds(scene: Scene, _: random.Random) -> Bites:
    """Bindings arrive after their sender has given up on them and has let go of their room."""
    hold = _Hold(scene)
    with scene.cluster.wire.trapping(hold):
        await once(lambda: hold.held, "a Binding to delay")
    with scene.timeline.in_force("wire"):
        await asyncio.sleep(2 * scene.settings.bind_deadline_s + 2)
        return await hold.release()


async def drop_bind_replies(scene: Scene, rng: random.Random) -> Bites:
    wanted, dropped = rng.randint(2, 6), 0

    async def drop(bind: Call) -> Reply | None:
        nonlocal dropped
        with scene.timeline.in_force("wire"):
            reply = await bind.deliver()
        if reply and reply.status == HTTPStatus.CREATED:
            dropped += 1
            return None
        return reply

    with scene.cluster.wire.trapping(drop):
        await once(lambda: dropped >= wanted, "replies to drop")
    return {"replies dropped": dropped}


async def _catches(hold: _Hold, within_s: float) -> bool:
    deadline = time.monotonic() + within_s
    while not hold.held and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return bool(hold.held)


@contextlib.contextmanager
def _barred(server: Server) -> Iterator[None]:
    server.endpoint.barred = True
    try:
        yield
    finally:
        server.endpoint.barred = False
