"""Faults in the middle of a gang's commit, whose first Binding has the plan, or of an eviction."""

import asyncio
import json
import random
from collections.abc import Callable
from http import HTTPStatus
from signal import SIGKILL

from benchmarks.chaos.facts import owner_of
from benchmarks.chaos.faults.scene import Bites, Scene, once
from benchmarks.chaos.member import eventually
from benchmarks.chaos.wire import BINDING, EVICTION, Call, Reply
from pipeline.gangs import PLAN_ANNOTATION

_FORBIDDEN = Reply(HTTPStatus.FORBIDDEN, b'{"kind": "Status", "message": "a policy forbids it"}')


def _plan(bind: Call) -> dict[str, str]:
    return dict(json.loads(bind.body["metadata"]["annotations"].get(PLAN_ANNOTATION, "{}")))


def _landed(reply: Reply | None) -> bool:
    return reply is not None and reply.status == HTTPStatus.CREATED


async def kill_leader_in_commit(scene: Scene, _: random.Random) -> Bites:
    """It dies when the first Binding has landed."""
    bind = await _kill_sender(scene, BINDING, lambda call: bool(_plan(call)), lands=True)
    return {"members left unbound": len(_plan(bind)) - 1}


async def kill_leader_in_eviction(scene: Scene, rng: random.Random) -> Bites:
    """It has prepared the eviction of a Job, and dies just before or after the first pod goes."""

    def of_a_job(call: Call) -> bool:
        pod = scene.auditor.pods.get(call.body["metadata"]["name"])
        return bool(pod and owner_of(pod) and not call.body["deleteOptions"]["dryRun"])

    lands = rng.choice([True, False])
    await _kill_sender(scene, EVICTION, of_a_job, lands=lands)
    return {f"evictions cut short {'after' if lands else 'before'} their first pod": 1}


async def _kill_sender(
    scene: Scene, kind: str, wanted: Callable[[Call], bool], *, lands: bool
) -> Call:
    """It gets no answer to the first such call, and stays down until the standby leads."""
    cluster = scene.cluster
    await cluster.roles()
    caught: list[Call] = []
    dead = asyncio.Event()

    async def trap(call: Call) -> Reply | None:
        if caught or not wanted(call):
            return await call.deliver()
        if lands and not _landed(reply := await call.deliver()):
            return reply
        caught.append(call)
        await asyncio.wait_for(dead.wait(), 60)
        return None

    with cluster.wire.trapping(trap, kind):
        await once(lambda: caught, f"the {kind} in which to kill the leader")
    leader, standby = sorted(cluster.servers, key=lambda server: server.name != caught[0].sender)
    with scene.timeline.in_force("servers"):
        await leader.end(SIGKILL)
        dead.set()
        await eventually(lambda: standby.metric("leader"), "the standby to lead")
        leader.restart()
    return caught[0]


async def lose_first_binding(lands: bool, scene: Scene, _: random.Random) -> Bites:
    """The connection is reset, so the sender cannot tell whether the Binding has landed."""
    caught: list[Call] = []

    async def trap(bind: Call) -> Reply | None:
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

    async def trap(bind: Call) -> Reply | None:
        about = bind.body["metadata"]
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
