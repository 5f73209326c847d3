"""Starts the cluster that the campaign disturbs."""

import asyncio
import base64
import contextlib
import copy
import json
import os
import random
import re
import signal
import sys
import time
from asyncio.subprocess import PIPE
from datetime import datetime
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.audit import Json
from benchmarks.chaos.census import Census
from benchmarks.chaos.member import HANG_S, Member, eventually
from benchmarks.chaos.probed import FILE_VARIABLE
from benchmarks.chaos.service import Endpoint, Service
from benchmarks.chaos.settings import Settings
from benchmarks.chaos.shapes import KEPT_CARDS, MAIN_POOL, POOL_LABEL, kept_node
from benchmarks.chaos.teams import set_up
from benchmarks.chaos.watch import read_json
from benchmarks.chaos.wire import Wire
from benchmarks.progress import until
from consumers.leadership.home import LEASE_NAME, leases_path
from consumers.leadership.lease import UNGATES_ANNOTATION, URL_ANNOTATION
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.local import install
from gpubus.local.broker import Broker
from gpubus.local.control_plane import ControlPlane
from gpubus.local.process import HOST, Child, free_port
from gpubus.local.webhook import register_webhook
from gpubus.scheduler_config import scheduler_config
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import GpubusError
from pipeline.events import decode, encode
from pipeline.kube.client import KubeClient

CARDS_A_NODE = 4
_MODELS = (
    GpuSpec(model="Tesla T4", memory_mib=15360, reserved_mib=450),
    GpuSpec(model="Tesla V100-SXM2-16GB", memory_mib=16384, reserved_mib=0),
)
_MIG_MODEL = GpuSpec(model="NVIDIA A30", memory_mib=24576, reserved_mib=0, mig=True)
_NAMESPACE, _SECRET = "gpubus", "gpubus-tls"


class Server(Member):
    def __init__(self, child: Child, port: int, tls_port: int = 0) -> None:
        super().__init__(child, self._is_ready)
        self._url = f"http://{HOST}:{port}"
        self.endpoint = Endpoint(tls_port, f"{self._url}/readyz")

    async def get(self, path: str) -> str:
        """The body of a 200, or nothing."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            timeout = aiohttp.ClientTimeout(total=5)
            async with aiohttp.request("GET", self._url + path, timeout=timeout) as reply:
                return await reply.text() if reply.status == 200 else ""
        return ""

    async def metric(self, name: str) -> float | None:
        """Summed over its labels. None if the server does not answer."""
        text = await self.get("/metrics")
        values = re.findall(rf"^gpubus_{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)
        return sum(map(float, values)) if text else None

    async def nodes(self) -> list[Json]:
        """Empty if the server does not answer."""
        text = await self.get("/v1/nodes")
        return json.loads(text)["items"] if text else []

    async def gpu_hours(self, until: datetime) -> dict[str, float]:
        """By namespace, as `gpubus report` prints them."""
        items = (await self.report(until, "namespace"))["items"]
        return {item["namespace"]: item["gpu_hours"] for item in items}

    async def report(self, until: datetime, by: str) -> Json:
        span = ("--from=1d", f"--to={until.isoformat()}")
        flags = (f"--server={self._url}", *span, f"--by={by}", "-ojson")
        command = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "gpubus", "report", *flags, stdout=PIPE, stderr=PIPE
        )
        try:
            text, errors = await asyncio.wait_for(command.communicate(), HANG_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                command.kill()
        if command.returncode:
            raise GpubusError(f"gpubus report failed: {errors.decode()}")
        return dict(json.loads(text))

    async def census(self) -> Census:
        """Each one stays beside the logs."""
        path = _census_file(self.child.log.parent, self.name)
        self.child.send(signal.SIGUSR1)
        await until(path.exists, f"{self.name} to count its objects", HANG_S)
        kept = path.rename(path.with_suffix(f".census-{time.strftime('%H%M%S')}.json"))
        return decode(kept.read_bytes(), Census)

    async def _is_ready(self) -> bool:
        return bool(await self.get("/readyz"))


class Fleet(Member):
    """One process with the agents and the simulated kubelets of some nodes."""

    def __init__(self, child: Child, nodes: set[str], port: int, clock_file: Path) -> None:
        super().__init__(child, partial(_listens, port))
        self.nodes = nodes
        self.skew_s = 0
        self._url = f"http://{HOST}:{port}/fault"
        self._clock_file = clock_file
        self.set_skew(0)

    def set_skew(self, seconds: int) -> None:
        """libfaketime reads this file each second, and shifts the process's wall clock by it."""
        self.skew_s, draft = seconds, self._clock_file.with_suffix(".new")
        draft.write_text(f"{seconds:+d}\n")
        draft.replace(self._clock_file)

    async def log_xid(self, node: str, index: int, code: int) -> None:
        """Nothing happens if the process does not answer."""
        fault = {"node": node, "kind": "xid", "gpu": index, "code": code}
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            timeout = aiohttp.ClientTimeout(total=5)
            async with aiohttp.request("POST", self._url, json=fault, timeout=timeout) as reply:
                if not reply.ok:
                    raise GpubusError(f"{self.name} refused {fault}: {await reply.text()}")


def _census_file(folder: Path, server: str) -> Path:
    return folder / f"{server}.census"


def _nodes(count: int) -> list[NodeSpec]:
    """So many for the main workload, and those that are kept apart."""
    kept = (
        NodeSpec(name=kept_node(pool), labels={POOL_LABEL: pool}, gpus=(_MODELS[1],) * cards)
        for pool, cards in KEPT_CARDS.items()
    )
    return [*map(_node, range(count)), *kept]


def _node(at: int) -> NodeSpec:
    """Of every eight, five share their cards, two are observed, and one has MIG."""
    place = at % 8
    return NodeSpec(
        name=f"node-{at}",
        labels={POOL_LABEL: MAIN_POOL},
        cpu="4" if place in (3, 4, 5) else "64",
        mode="observe" if place in (5, 6) else "share",
        gpus=(_MIG_MODEL if place == 7 else _MODELS[at // 2 % 2],) * CARDS_A_NODE,
    )


async def _listens(port: int) -> bool:
    with contextlib.suppress(OSError):
        (await asyncio.wait_for(asyncio.open_connection(HOST, port), 5))[1].close()
        return True
    return False


class Cluster:
    def __init__(self, settings: Settings, folder: Path, stack: contextlib.AsyncExitStack) -> None:
        self._settings = settings
        self._nodes = _nodes(settings.nodes)
        self._folder = folder
        self._stack = stack
        self.members: list[Member] = []

    async def start(self) -> None:
        """Everything but the Service, which the caller runs, and what depends on it."""
        self.plane = plane = ControlPlane(await install.kubernetes_bin(), self._folder)
        self._launch(Member(plane.etcd()))
        self.api_server = self._launch(Member(plane.api_server(), plane.ready))
        broker = Broker(self._folder)
        # A killed broker may not register again until its old session has ended.
        broker.properties["broker.session.timeout.ms"] = "3000"
        broker.properties["broker.heartbeat.interval.ms"] = "500"
        self.kafka = KafkaSettings(address=broker.address)
        self.broker = self._launch(Member(await broker.prepare(), broker.ready))
        await self.api_server.until_ready()
        auditors = await self._second_api_server()
        self.client = await self._stack.enter_async_context(KubeClient.connect(plane.kubeconfig))
        self.fleets = [await self._fleet(number) for number in range(2)]
        await self.client.call("POST", "/api/v1/namespaces", {"metadata": {"name": _NAMESPACE}})
        await set_up(self.client, self._settings.nodes * CARDS_A_NODE, self._settings.teams)
        self.wire = await self._stack.enter_async_context(contextlib.aclosing(Wire(plane)))
        self.servers = [await self._server(name) for name in ("server-a", "server-b")]
        self.witness = await self._witness()
        endpoints = (server.endpoint for server in self.servers)
        self.service = Service(endpoints, random.Random(self._settings.seed))
        await auditors.until_ready()
        self._launch(Member(self._audit_plane.controllers()))  # For Jobs and the budgets' status.

    async def connect(self) -> None:
        """Point the schedulers and the webhook at the Service."""
        for server in self.servers:
            await server.until_ready()
        secret = f"/api/v1/namespaces/{_NAMESPACE}/secrets/{_SECRET}-scheduler"
        pems = (await read_json(self.client, secret))["data"]
        url = f"https://{HOST}:{self.service.port}"
        config = scheduler_config(url, str(self.plane.kubeconfig))
        tls = {"caData": pems["ca.crt"], "certData": pems["tls.crt"], "keyData": pems["tls.key"]}
        for extender in config["extenders"]:
            extender |= {"enableHTTPS": True, "tlsConfig": dict(tls)}
        self.schedulers = [
            self._launch(Member(self.plane.default_scheduler())),
            self._launch(Member(self.plane.scheduler_from("gpu-scheduler", config))),
        ]
        authority = self._folder / "gpubus-ca.crt"
        authority.write_bytes(base64.b64decode(pems["ca.crt"]))
        await register_webhook(self.plane.kubeconfig, self.service.port, authority)
        await self.until_all_alive()

    async def roles(self) -> tuple[Server, Server]:
        """The leader and the standby, once both are ready and exactly one leads."""
        found: list[Server] = []

        async def settled() -> bool:
            leads = {server: await server.metric("leader") for server in self.servers}
            found[:] = sorted(leads, key=lambda server: not leads[server])
            return set(leads.values()) == {0, 1} and all(s.endpoint.ready for s in found)

        await eventually(settled, "one leader and one standby")
        return found[0], found[1]

    async def until_all_alive(self) -> None:
        async def alive() -> bool:
            counts = [await each.metric("nodes_alive") for each in (*self.servers, self.witness)]
            return set(counts) == {len(self._nodes)}

        await eventually(alive, "every server to see every node alive")

    async def _second_api_server(self) -> Member:
        """On the same etcd, and never disturbed: a restart would leave a gap in a watch."""
        self._audit_plane = plane = copy.copy(self.plane)
        plane.port, plane.kubeconfig = free_port(), self._folder / "audit-kubeconfig"
        plane.write_kubeconfig(plane.kubeconfig, plane.port)
        child = plane.api_server()
        child.name, child.log = "audit-apiserver", self._folder / "audit-apiserver.log"
        self.audit_client = await self._stack.enter_async_context(
            KubeClient.connect(plane.kubeconfig)
        )
        return self._launch(Member(child, plane.ready))

    async def _fleet(self, number: int) -> Fleet:
        name, port = f"agents-{number}", free_port()
        nodes = self._nodes[number::2]
        node_file, clock_file = self._folder / f"{name}.json", self._folder / f"{name}.clock"
        node_file.write_bytes(encode(nodes))
        faketime = (await install.program("faketime", "libfaketime")).parents[1]
        child = self._python(
            name,
            "benchmarks.chaos.fleet",
            *map(str, (node_file, self.plane.kubeconfig, self.kafka.address, port)),
            LD_PRELOAD=str(faketime / "lib" / "faketime" / "libfaketimeMT.so.1"),
            FAKETIME_TIMESTAMP_FILE=str(clock_file),
            FAKETIME_CACHE_DURATION="1",
            DONT_FAKE_MONOTONIC="1",
        )
        fleet = Fleet(child, {node.name for node in nodes}, port, clock_file)
        self._launch(fleet)
        return fleet

    async def _server(self, name: str) -> Server:
        settings, (api_port, port, tls_port) = self._settings, (free_port() for _ in range(3))
        kubeconfig = self._folder / f"{name}-kubeconfig"
        self.plane.write_kubeconfig(kubeconfig, api_port)
        await self._stack.enter_async_context(self.wire.entrance(name, api_port))
        child = self._serve(
            name,
            kubeconfig,
            *(f"--port={port}", f"--namespace={_NAMESPACE}"),
            f"--leader-lease-seconds={settings.lease_s}",
            f"--bind-deadline-seconds={settings.bind_deadline_s}",
            *(f"--tls-secret={_SECRET}", f"--tls-name={HOST}", f"--webhook-port={tls_port}"),
        )
        server = Server(child, port, tls_port)
        self._launch(server)
        return server

    async def _witness(self) -> Server:
        """A standby for the whole run: its Lease is another one, held by a server that is not."""
        notes = {URL_ANNOTATION: f"http://{HOST}:0", UNGATES_ANNOTATION: "true"}
        lease = {
            "metadata": {"name": LEASE_NAME, "annotations": notes},
            "spec": {"holderIdentity": "nobody", "leaseDurationSeconds": 10**6},
        }
        await self.client.call("POST", leases_path("default"), lease)
        port = free_port()
        flags = (f"--port={port}", "--namespace=default")
        witness = Server(self._serve("witness", self.plane.kubeconfig, *flags), port)
        self._launch(witness)
        return witness

    def _serve(self, name: str, kubeconfig: Path, *flags: str) -> Child:
        settings, census = self._settings, {FILE_VARIABLE: str(_census_file(self._folder, name))}
        module = "leaky" if settings.leaky else "probed" if settings.fenced else "unfenced"
        shared = ("--leader-elect", f"--kubeconfig={kubeconfig}", f"--kafka={self.kafka.address}")
        return self._python(name, f"benchmarks.chaos.{module}", "serve", *shared, *flags, **census)

    def _python(self, name: str, *arguments: str, **variables: str) -> Child:
        env = {key: value for key, value in os.environ.items() if not key.startswith("GPUBUS_")}
        env |= variables | {"PYTHONPATH": str(Path(__file__).parents[2])}
        return Child(name, [sys.executable, "-m", *arguments], self._folder, env)

    def _launch(self, member: Member) -> Member:
        self._stack.enter_context(member.child)
        self.members.append(member)
        return member
