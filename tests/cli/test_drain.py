"""`gpubus drain` and `uncordon` edit a real API server's Nodes. The test plays the server's watch."""

from datetime import UTC, datetime

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from consumers.api.emptying import EmptyingReads
from consumers.api.throttle import in_turn
from consumers.controllers.emptying import EmptyingController
from pipeline.cordon import CORDON_PREFIX, DRAIN_AT_PREFIX
from pipeline.http import json_reply
from pipeline.kube.objects import Node
from pipeline.kube.watch import list_of
from tests.support.lists import list_nodes, list_pods
from tests.support.reclaiming import ReclaimingRig, owned

NODES = "/api/v1/nodes"
LATER = "--at 2099-03-04T08:00 --timezone Europe/Berlin"
AT = datetime(2099, 3, 4, 7, tzinfo=UTC)


class Rig(ReclaimingRig):
    async def watch(self):
        """The annotations of the nodes that have any."""
        nodes = await list_of(self.api, NODES, Node)
        for node in nodes:
            self.view.node_seen(node)
        return {n.metadata.name: n.metadata.annotations for n in nodes if n.metadata.annotations}


@pytest.fixture
async def rig(api, plane, command):
    rig = Rig()
    rig.api, rig.old_server = api, False
    for name, cards in {"a": 2, "b": 1, "c": 1}.items():
        pods = [owned(f"on-{name}", owner="web", gpu=1)] * (name != "c")
        rig.node(name, [16000] * cards, *pods)
        await api.call("POST", NODES, {"metadata": {"name": name}})
    reads = EmptyingReads(rig.view, rig.world.scheduler, rig.emptying)

    async def nodes(_):
        await rig.watch()
        return json_reply(list_nodes(rig.view))

    async def drain(request):
        return {"items": []} if rig.old_server else await reads.drain(request)

    async def pods(_):
        return json_reply(list_pods(rig.view))

    routes = web.Application()
    routes.add_routes([web.get("/v1/nodes", nodes), web.get("/v1/drain", in_turn(drain))])
    routes.router.add_get("/v1/pods", pods)
    async with TestServer(routes) as server:
        rig.command = command
        rig.command.setenv("GPUBUS_SERVER", str(server.make_url("")).rstrip("/"))
        rig.command.setenv("GPUBUS_KUBECONFIG", str(plane.kubeconfig))
        yield rig


async def test_a_drain_is_planned_shown_and_cancelled(rig):
    said = await rig.command.words(f"drain a b a {LATER} --reason firmware")
    assert "The drain of a:0-1, b:0 begins at 2099-03-04 08:00 CET, in " in said
    assert "gpubus uncordon a b cancels it" in said
    text = f"{AT.timestamp():.0f} firmware"
    assert (await rig.watch())["b"] == {DRAIN_AT_PREFIX + "b-0": text}
    note = "a GPU 0-1 will be drained at 2099-03-04 07:00 UTC: firmware"
    assert note in await rig.command.words("drain a --dry-run")
    assert note in await rig.command.words("top node a")
    await rig.command(f"drain a {LATER} --reason fans")
    await rig.watch()
    plan = msgspec.to_builtins(list_nodes(rig.view))["items"][0]["gpus"][0]["planned_drain"]
    assert plan == {"at": "2099-03-04T07:00:00Z", "reason": "fans", "force": False}
    assert "its drain at 2099-03-04 07:00 UTC is cancelled" in await rig.command("uncordon a b")
    assert await rig.watch() == {}


async def test_nothing_is_marked_unless_everything_can_be(rig):
    assert "is named 'x' or 'y'" in await rig.command("drain a x y", status=1)
    assert "does not name one card of b" in await rig.command("drain a b --gpu 1", status=2)
    assert "is in the past" in await rig.command("drain a --at 2020-01-01", status=2)
    assert "would begin at 2099" in await rig.command.words(f"drain a b {LATER} --dry-run")
    rig.old_server = True
    for words in ("a b", f"a {LATER}"):
        assert "too old" in await rig.command(f"drain {words}", status=1)
    rig.old_server = False
    await rig.api.call("DELETE", f"{NODES}/b")
    assert "not found" in await rig.command("drain a b", status=1)
    assert await rig.watch() == {}


async def test_several_nodes_share_the_budgets_and_are_waited_for_together(rig):
    rig.budget("web", 1)
    rows = (await rig.command.json("drain a b --gpu 0 --dry-run"))["items"]
    assert [(row["node"], row["state"]) for row in rows] == [("a", "evictable"), ("b", "blocked")]
    await rig.command("drain c b --timeout-seconds 0", status=1, printing=True)
    assert "1 pod(s) are still on c:0, b:0" in " ".join(rig.command.err.split())
    rig.world.end("on-b")
    assert "drained c:0, b:0; gpubus uncordon c b returns them" in await rig.command("drain c b")


async def test_a_plan_whose_cancellation_the_leader_has_yet_to_see_does_not_begin(rig):
    await rig.command(f"drain a b {LATER}")
    await rig.watch()
    await rig.command("uncordon a")
    rig.world.tick(after=AT.timestamp() - rig.world.wall_ms / 1000)
    leader = EmptyingController(rig.view, rig.world.scheduler, rig.api, rig.evictor)
    await leader.step(rig.world.now)
    marks = await rig.watch()
    assert (list(marks), marks["b"][CORDON_PREFIX + "b-0"]) == (["b"], "drained")
