"""Faults in the middle of a gang's commit, whose first Binding carries the plan."""

import asyncio
import json
import random
from http import HTTPStatus
from signal import SIGKILL

from benchmarks.chaos.faults.scene import Bites, Scene, once
from benchmarks.chaos.member import eventually
from benchmarks.chaos.wire import Bind, Reply
from pipeline.gangs import PLAN_ANNOTATION

_FORBIDDEN = Reply(HTTPStatus.FORBIDDEN, b'{"kind": "Status", "message": "a policy forbids it"}')


def _plan(bind: Bind) -> dict[str, str]:
    return dict(json.loads(bind.binding["metadata"]["annotations"].get(PLAN_ANNOTATION, "{}")))


def _landed(reply: Reply | None) -> bool:
    return reply is not None and reply.status == HTTPStatus.CREATED


async def kill_leader_in_commit(scene: Scene, _: random.Random) -> Bites:
    """It dies when the first Binding has landed, and stays down until the standby leads."""
    cluster = scene.cluster
    await cluster.roles()
    caught: list[Bind] = []
    dead = asyncio.Event()

    async def trap(bind: Bind) -> Reply | None:
        reply = await bind.deliver()
        if caught or not (_plan(bind) and _landed(reply)):
            return reply
        caught.append(bind)
        await asyncio.wait_for(dead.wait(), 60)
        return None

    with cluster.wire.trapping(trap):
        await once(lambda: caught, "a gang's first Binding")
    leader, standby = sorted(cluster.servers, key=lambda server: server.name != caught[0].sender)
    with scene.timeline.in_force("servers"):
        await leader.end(SIGKILL)
        dead.set()
        await eventually(lambda: standby.metric("leader"), "the standby to lead")
        leader.restart()
    return {"members left unbound": len(_plan(caught[0])) - 1}


async def lose_first_binding(lands: bool, scene: Scene, _: random.Random) -> Bites:
    """The connection is reset, so the sender cannot tell whether the Binding has landed."""
    caught: list[Bind] = []

    async def trap(bind: Bind) -> Reply | None:
        if caught or not _plan(bind):
            return await bind.deliver()
        if lands and not _landed(reply := await bind.deliver()):
            return reply
        caught.append(bind)
        return None

    with scene.cluster.wire.trapping(trap):
        await once(lambda: caught, "a gang's first Binding")
    with scene.timeline.in_force("wire"):
        await asyncio.sleep(scene.settings.bind_deadline_s)
    return {"commits left in doubt": 1}


async def forbid_member(scene: Scene, _: random.Random) -> Bites:
    """After the first Binding, one other member's are refused until the gang has been evicted."""
    auditor, barred, first = scene.auditor, set[str](), list[str]()

    async def trap(bind: Bind) -> Reply | None:
        about = bind.binding["metadata"]
        if about["uid"] in barred:
            return _FORBIDDEN
        reply = await bind.deliver()
        if not barred and _plan(bind) and _landed(reply):
            barred.add(max(_plan(bind).keys() - {about["uid"]}))
            first.append(about["name"])
        return reply

    with scene.cluster.wire.trapping(trap):
        await once(lambda: first and first[0] in auditor.bound_at, "a gang's first Binding")
        with scene.timeline.in_force("gangs"):
            await once(lambda: first[0] not in auditor.pods, "the gang to be rolled back")
    return {"gangs evicted": 1}
