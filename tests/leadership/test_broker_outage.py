"""Servers that start while a real broker is stopped, behind the real kube-scheduler."""

import asyncio
import contextlib
import json
import signal

from consumers.leadership import readiness
from consumers.leadership.settings import ElectionSettings
from consumers.state.refusals import Refusal
from consumers.state.view import View
from gpubus.local.broker import Broker
from gpubus.local.process import HOST, free_port
from gpubus.local.webhook import register_webhook
from gpubus.server import serve
from gpubus.server_settings import ServerSettings, WebhookSettings
from gpubus.sim.fleet import run_fleet
from pipeline.bus.base import Batch
from pipeline.bus.kafka import KafkaBus
from pipeline.bus.settings import KafkaSettings
from pipeline.kube.webhooks import REGISTRATION
from tests.support.cluster import Cluster
from tests.support.manifests import pod
from tests.support.servers import background, until
from tests.support.service import node


class Server(Cluster):
    async def status(self, path):
        return (await self.http(path))[0]

    async def in_service(self):
        return await self.status("/readyz/webhook") == 200

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])


async def test_pods_are_created_wait_and_then_start(plane, api, namespace, tmp_path, monkeypatch):
    monkeypatch.setattr(readiness, "SILENCE_S", 1.0)
    broker = Broker(tmp_path)
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context

        async def bus(address=broker.address):
            return await enter(contextlib.aclosing(KafkaBus(KafkaSettings(address=address))))

        async def start(bus):
            settings = ServerSettings(
                kubeconfig=plane.kubeconfig,
                port=free_port(),
                webhook=WebhookSettings(free_port(), plane.cert_file, plane.key_file),
                election=ElectionSettings(namespace=namespace, advertise_host=HOST),
            )
            server = Server(api, f"http://{HOST}:{settings.port}")
            server.task = await enter(background(serve(settings, bus)))
            server.webhook_port = settings.webhook.port
            return server

        kafka = stack.enter_context(await broker.prepare())
        await kafka.wait_until(broker.ready)
        fleet = run_fleet([node("a", 16384)], plane.kubeconfig, await bus(), free_port())
        await enter(background(fleet))
        old = await start(await bus())
        await old.until_alive({"a"})
        await until(lambda: old.metric("leader"))

        # A rolling update must not replace a server that reads the bus by one that cannot.
        astray = await start(await bus(f"{HOST}:{free_port()}"))
        await asyncio.sleep(2 * readiness.SILENCE_S)

        async def held_back():
            status, text = await astray.http("/readyz/webhook")
            return status == 503 and json.loads(text)["waiting_for"] == ["the replay of the bus"]

        await until(held_back)
        kafka.send(signal.SIGSTOP)
        await until(astray.in_service)
        assert [await each.metric("leader") for each in (old, astray)] == [1, 0]

        await asyncio.gather(old.stop(), astray.stop())
        new = await start(await bus())
        stack.enter_context(plane.scheduler(new.server))
        await until(new.in_service)
        assert (await new.status("/readyz"), await new.metric("ready")) == (503, 0)
        stack.push_async_callback(api.call, "DELETE", REGISTRATION)
        await register_webhook(plane.kubeconfig, new.webhook_port, plane.cert_file)
        await new.create(pod("patient", mem=1024))
        await new.refused("patient", Refusal.LOADING)
        assert await new.metric("leader") == 0

        async def bound():
            assert await new.in_service()
            return await new.node_of("patient")

        kafka.send(signal.SIGCONT)
        assert await until(bound) == "a"


def test_a_server_that_is_still_reading_is_kept_out_and_one_that_was_let_in_stays(monkeypatch):
    view, leader = View(), {"reads": False}
    ready = readiness.WebhookReadiness(view, lambda: leader["reads"])
    monkeypatch.setattr(readiness, "SILENCE_S", 0)
    assert not ready()  # The webhook needs the nodes.
    view.nodes_listed(set())
    view.pods_listed(set(), 0)
    monkeypatch.setattr(readiness, "SILENCE_S", 3600)
    assert not ready()
    view.fold(Batch(replayed=True), now=0, wall_ms=0)
    assert ready()
    view.fold(Batch(reset=True), now=0, wall_ms=0)  # The broker came back empty.
    assert (view.ready, ready()) == (False, True)
    leader["reads"] = True
    assert not ready()
