"""Two servers and a real API server, which each reaches through a proxy of its own."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web

from consumers.leadership import fence
from consumers.leadership.forwarding import NO_LEADER
from consumers.leadership.home import leases_path
from consumers.leadership.settings import ElectionSettings
from gpubus.local.process import HOST, free_port
from gpubus.server import ServerSettings, serve
from gpubus.sim.fleet import run_fleet
from pipeline.bus.base import Batch
from pipeline.bus.memory import MemoryBus
from pipeline.kube.objects import QUEUE_GATE
from pipeline.topics import Topic
from tests.support.bus import events
from tests.support.cluster import Cluster, args, binding
from tests.support.manifests import pod
from tests.support.proxy import proxied_api
from tests.support.servers import background, until
from tests.support.service import node, service

NEVER_S = 600
"""A Lease that outlasts the test, so that only a hand-over can move the lead."""


class Server(Cluster):
    async def leads(self):
        return await self.metric("leader") == 1

    async def answer(self, name, body):
        """As the scheduler does, try again while there is no leader."""

        async def once():
            reply = await self.verb(name, body)
            return "leader" not in reply["Error"] and reply

        return await until(once)

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    def disturb(self, **handlers):
        """Handlers for calls by their kind: lease, binding, watch, patch or other."""

        async def intercept(request, forward):
            kinds = {
                "lease": "/leases" in request.path,
                "binding": request.path.endswith("/binding"),
                "watch": "watch" in request.query,
                "patch": request.method == "PATCH",
                "other": True,
            }
            handler = handlers.get(next(kind for kind, holds in kinds.items() if holds))
            return await (handler(request, forward) if handler else forward())

        self.proxy.intercept = intercept
        if "watch" in handlers:
            self.proxy.cut_streams()


async def drop(request, _):
    request.transport.abort()
    return web.Response(status=503)


@pytest.fixture
async def start(plane, api, namespace, tmp_path_factory):
    bus = MemoryBus()
    # As a server leaves it. The first ever to make one waits a moment.
    await api.call(
        "POST",
        leases_path(namespace),
        {"metadata": {"name": "gpubus"}, "spec": {"leaseDurationSeconds": 1}},
    )
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        await enter(background(run_fleet([node("a", 16384)], plane.kubeconfig, bus, free_port())))

        async def start(lease_s, *, port=None, deadline_s=None, own_bus=None, **handlers):
            proxy = await enter(proxied_api(plane, tmp_path_factory.mktemp("proxy")))
            settings = ServerSettings(
                kubeconfig=proxy.kubeconfig,
                port=port or free_port(),
                bind_deadline_s=deadline_s or min(10, lease_s - 3),
                bus_outage_s=10 if own_bus else 300,
                election=ElectionSettings(
                    namespace=namespace, advertise_host=HOST, lease_s=lease_s
                ),
            )
            server = Server(api, f"http://{HOST}:{settings.port}")
            server.proxy, server.bus, server.port = proxy, bus, settings.port
            server.disturb(**handlers)
            server.task = await enter(background(serve(settings, own_bus(bus) if own_bus else bus)))
            await server.until_alive({"a"})
            return server

        yield start


async def pair(start, lease_s, **settings):
    first = await start(lease_s, **settings)
    await until(first.leads)
    return first, await start(NEVER_S)


async def test_a_standby_is_ready_forwards_one_hop_and_takes_over_at_a_clean_stop(start):
    a, b = await pair(start, NEVER_S)
    assert (await b.http("/readyz"))[0] == 200
    one, two = await b.create(pod("one", mem=10000), pod("two", mem=10000))
    assert (await b.answer("filter", args(one, "a")))["NodeNames"] == ["a"]
    assert await b.verb("bind", binding(one, "a")) == {"Error": ""}
    assert [await each.metric('binds_total{result="bound"') for each in (a, b)] == [1, 0]
    again = await b.http("/filter", args(two, "a"), headers={"X-Gpubus-Forwarded": "1"})
    assert json.loads(again[1]) == {"Error": NO_LEADER}

    await a.stop()
    assert [d["pod"] for d in await events(a.bus, Topic.DECISIONS) if d["kind"] == "bound"] == [
        "default/one"
    ]
    assert (await b.answer("filter", args(two, "a")))["NodeNames"] == []
    assert await b.leads()


async def test_a_change_is_published_that_a_dead_leader_never_saw(start, plane):
    class Mute:
        def __init__(self, bus):
            self.follow = bus.follow

        async def publish(self, *_):
            await asyncio.Future()

    a, b = await pair(start, 5, own_bus=Mute)
    a.disturb(lease=drop)
    async with background(run_fleet([node("b", 16384)], plane.kubeconfig, a.bus, free_port())):

        async def published():
            found = await events(a.bus, Topic.DECISIONS)
            return any((each["kind"], each["node"]) == ("node-alive", "b") for each in found)

        await until(b.leads)
        await until(published, timeout=10)


async def test_a_leader_that_returns_binds_nothing_until_it_has_caught_up(start):
    a, b = await pair(start, 5)
    big, small = await a.create(pod("big", mem=12288), pod("small", mem=8192))
    a.disturb(lease=drop, watch=drop, other=drop)
    await until(b.leads)
    assert await b.answer("bind", binding(big, "a")) == {"Error": ""}
    await b.stop()

    listing, go_on = asyncio.Event(), asyncio.Event()

    async def hold_the_full_list(request, forward):
        if "status.phase" in request.query.get("fieldSelector", ""):
            listing.set()
            await go_on.wait()
        return await forward()

    a.disturb(watch=drop, other=hold_the_full_list)
    await listing.wait()
    assert await a.booked("a") == [0]  # It holds the Lease, and has yet to hear of the booking.
    assert await a.verb("bind", binding(small, "a")) == {"Error": NO_LEADER}
    go_on.set()
    assert await a.answer("bind", binding(small, "a")) == {"Error": "not enough free GPU memory"}
    assert await a.node_of("small") is None


async def test_a_binding_that_arrives_after_the_take_over_is_refused(start):
    a, b = await pair(start, 5)
    late, rival = await a.create(pod("late", mem=12288), pod("rival", mem=12288))
    sent, go_on, outcome = asyncio.Event(), asyncio.Event(), asyncio.Future()

    async def hold(_, forward):
        async def deliver():
            await go_on.wait()
            outcome.set_result((await forward()).status)

        sent.set()
        await asyncio.shield(asyncio.ensure_future(deliver()))
        return web.Response(status=503)

    a.disturb(binding=hold)
    call = asyncio.ensure_future(a.answer("bind", binding(late, "a")))
    await sent.wait()
    a.disturb(lease=drop, binding=hold)
    await until(b.leads)
    assert await b.answer("bind", binding(rival, "a")) == {"Error": ""}
    go_on.set()
    assert await outcome == 409
    assert (await call)["Error"]
    assert await a.node_of("late") is None


@pytest.mark.parametrize("elected", [True, False], ids=["leader", "lone server"])
async def test_a_binding_that_arrives_after_its_room_was_freed_is_refused(
    plane, api, namespace, tmp_path, elected
):
    election = ElectionSettings(namespace=namespace, advertise_host=HOST, lease_s=NEVER_S)
    async with (
        proxied_api(plane, tmp_path) as proxy,
        service(
            plane,
            api,
            [node("a", 16384)],
            kubeconfig=proxy.kubeconfig,
            bind_deadline_s=5,
            election=election if elected else None,
        ) as cluster,
    ):
        late, rival = await cluster.create(pod("late", mem=12288), pod("rival", mem=12288))
        on_the_way = []

        async def delay(request, forward):
            if not request.path.endswith("/late/binding"):
                return await forward()
            on_the_way.append(forward)
            return await drop(request, forward)

        async def bound(manifest):
            return await cluster.verb("bind", binding(manifest, "a")) == {"Error": ""}

        async def sent():
            return not await bound(late) and on_the_way

        proxy.intercept = delay
        await until(sent)
        await until(lambda: bound(rival))
        assert (await on_the_way[0]()).status == 409
        assert await cluster.node_of("late") is None


async def test_binds_stop_one_deadline_before_the_lease_could_end(start):
    a = await start(NEVER_S, deadline_s=NEVER_S - 3)
    await until(a.leads)
    (created,) = await a.create(pod(mem=1))
    a.disturb(lease=drop)

    async def stopped():
        return (await a.verb("filter", args(created, "a")))["Error"] == NO_LEADER

    await until(stopped)
    assert await a.verb("bind", binding(created, "a")) == {"Error": NO_LEADER}
    a.disturb()
    assert await a.answer("bind", binding(created, "a")) == {"Error": ""}
    assert await a.metric("takeovers_total") == 1


async def test_an_edit_of_the_pod_during_its_bind_costs_only_a_retry(start, api):
    a = await start(NEVER_S)
    (created,) = await a.create(pod(mem=1))
    statuses = []

    async def edit_first(_, forward):
        if not statuses:
            label = {"metadata": {"labels": {"edited": "yes"}}}
            await api.call("PATCH", "/api/v1/namespaces/default/pods/p", label)
        reply = await forward()
        statuses.append(reply.status)
        return reply

    a.disturb(binding=edit_first)
    assert await a.answer("bind", binding(created, "a")) == {"Error": ""}
    assert statuses == [409, 201]


async def test_a_deleted_lease_makes_no_second_leader(start, api, namespace):
    a, b = await pair(start, NEVER_S)
    lease, misses = f"{leases_path(namespace)}/gpubus", []

    async def count(_, forward):
        reply = await forward()
        misses.append(reply.status)
        return reply

    b.disturb(lease=count)
    await until(lambda: 200 in misses)
    a.disturb(lease=drop)
    await api.call("DELETE", lease)
    await until(lambda: misses.count(404) >= 2)
    assert 201 not in misses
    a.disturb()
    await until(lambda: misses[-1] == 200)
    assert (await a.leads(), await b.leads()) == (True, False)


async def test_a_restart_does_not_wait_for_its_own_lease_nor_for_a_pod_it_may_not_edit(
    start, caplog
):
    a = await start(NEVER_S)
    await until(a.leads)
    a.disturb(lease=drop)  # So it dies without releasing it.
    await a.stop()
    await a.create(pod(mem=1))
    refusals = []

    async def forbid(*_):
        refusals.append(1)
        return web.json_response({"message": "a policy forbids it"}, status=403)

    a = await start(NEVER_S, port=a.port, patch=forbid)
    await until(a.leads)
    assert refusals
    assert "1 waiting pod(s) cannot be edited" in caplog.text


async def test_a_busy_api_server_is_no_reason_to_lead_without_the_fence(start, api):
    await api.call("POST", "/api/v1/namespaces/default/pods", pod(mem=1))
    statuses = []

    async def busy_at_first(_, forward):
        reply = web.Response(status=503) if len(statuses) < 3 else await forward()
        statuses.append(reply.status)
        return reply

    a = await start(NEVER_S, patch=busy_at_first)
    await until(a.leads)
    assert statuses[:4] == [503, 503, 503, 200]


async def test_a_pod_whose_edit_never_ends_does_not_stop_the_cluster(
    start, api, monkeypatch, caplog
):
    monkeypatch.setattr(fence, "BUSY_PATIENCE_S", 0.5)
    await api.call("POST", "/api/v1/namespaces/default/pods", pod(mem=1))
    a = await start(NEVER_S, patch=drop)
    await until(a.leads)
    assert "1 waiting pod(s) cannot be edited" in caplog.text


async def test_a_blanked_lease_has_to_run_out(start, api, namespace):
    _, b = await pair(start, NEVER_S)
    calls = []

    async def note(request, forward):
        calls.append(request.method)
        return await forward()

    await api.call("PATCH", f"{leases_path(namespace)}/gpubus", {"spec": {"holderIdentity": ""}})
    b.disturb(lease=note)
    await until(lambda: len(calls) >= 3)
    assert set(calls) == {"GET"}


async def test_a_leader_that_alone_loses_the_bus_hands_over(start):
    class Cut:
        cut = False

        def __init__(self, bus):
            self.publish, self._follow = bus.publish, bus.follow

        async def follow(self, *arguments, **options):
            async with contextlib.aclosing(self._follow(*arguments, **options)) as batches:
                async for batch in batches:
                    yield Batch(replayed=True) if Cut.cut else batch

    a, b = await pair(start, NEVER_S, own_bus=Cut)
    Cut.cut = True
    await until(b.leads)
    assert not await a.leads()


async def test_a_standby_explains_with_what_only_the_leader_knows(start):
    a, b = await pair(start, NEVER_S)
    held, _ = await a.create(
        *(pod(name, mem=10000, spec={"schedulerName": "gpubus"}) for name in ("held", "other"))
    )
    await b.answer("filter", args(held, "a"))
    assert json.loads((await b.http("/v1/why?pod=default/other"))[1])["state"] == "waiting"


async def test_calls_that_use_up_every_connection_do_not_starve_the_lease(start, api, namespace):
    server, hanging, release = await start(8), [], asyncio.Event()
    await until(server.leads)

    async def hang(request, forward):
        hanging.append(request)
        await release.wait()
        return await forward()

    async def renewed_at():
        lease = json.loads(await api.call("GET", f"{leases_path(namespace)}/gpubus"))
        return lease["spec"]["renewTime"]

    async def used_up():
        return len(hanging) >= 55

    server.disturb(other=hang)
    ghosts = [{"metadata": {"name": f"p{n}", "uid": f"u{n}"}} for n in range(100)]
    calls = asyncio.gather(*(server.verb("bind", binding(ghost, "a")) for ghost in ghosts))
    await until(used_up)
    await asyncio.sleep(0.2)
    before = await renewed_at()

    async def renewed():
        return await renewed_at() != before

    await until(renewed, timeout=10)  # The calls would give up after 15 s.
    release.set()
    await calls


async def gated_backlog(server):
    """A pod that cannot start, with our gate and another's. Returns a reader of its gates."""
    gates = [{"name": "example.com/theirs"}, {"name": QUEUE_GATE}]
    await server.create(pod("w", mem=99999, spec={"schedulerName": "gpubus", "schedulingGates": gates}))  # fmt: skip

    async def seen():
        return "/w" in (await server.http("/v1/pods"))[1].replace('"name":"', "/")

    async def ours():
        found = (await server.pod("w"))["spec"]["schedulingGates"]
        assert found in (gates, gates[:1])
        return found == gates

    await until(seen)
    return ours


async def test_gates_stay_through_a_hand_over_and_go_with_the_last_server(start):
    a, b = await pair(start, NEVER_S)
    has_our_gate = await gated_backlog(a)
    await a.stop()
    await until(b.leads)
    assert await has_our_gate()
    await b.stop()
    assert not await has_our_gate()


async def test_a_standby_removes_the_gates_under_a_leader_that_knows_none(start, api, namespace):
    path = f"{leases_path(namespace)}/gpubus"
    old = {"holderIdentity": "old", "leaseDurationSeconds": NEVER_S}
    url = {"gpubus.io/url": f"http://{HOST}:{free_port()}"}
    await api.call("PATCH", path, {"metadata": {"annotations": url}, "spec": old})
    standby = await start(NEVER_S)
    has_our_gate = await gated_backlog(standby)

    async def opened():
        return not await has_our_gate()

    await until(opened)
    assert not await standby.leads()
