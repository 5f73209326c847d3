"""The whole local stack, from an empty folder to a cluster that schedules."""

import asyncio
import contextlib
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import msgspec

from consumers.api.status import Status
from gpubus.client.server import ServerClient
from gpubus.inputs.nodes import NodeSpec
from gpubus.inputs.pools import load_pools
from gpubus.local import install
from gpubus.local.broker import Broker
from gpubus.local.commands import NODE_FILE, Ports, agents_command, server_command
from gpubus.local.control_plane import VOLUME_CONTROLLERS, ControlPlane
from gpubus.local.custom_resources import NAMESPACE, install_custom_resources
from gpubus.local.process import HOST, Child, free_port
from gpubus.local.webhook import register_webhook
from gpubus.server import serve
from gpubus.server_settings import ServerSettings, WebhookSettings
from gpubus.sim.fleet import run_fleet
from gpubus.sim.volumes import provision_volumes
from gpubus.stack_file import RUN_DIR, STACK_FILE, StackInfo
from pipeline.bus.kafka_topics import ensure_topics
from pipeline.bus.memory import MemoryBus
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import GpubusError, UsageError
from pipeline.events import encode
from pipeline.tasks import Loop, supervise

log = logging.getLogger(__name__)

_READY_WITHIN_S = 300
_CRASHES_PER_MINUTE = 6


@dataclass(frozen=True, kw_only=True)
class StackSettings:
    folder: Path
    nodes: Sequence[NodeSpec]
    server: ServerSettings
    over_kafka: bool = False
    kafka_address: str | None = None
    """A broker that exists. Without it, a stack over Kafka starts its own."""
    topic_prefix: str = "gpubus"
    external: Ports | None = None
    """Over Kafka: someone else starts the server and the agents, on these ports."""
    manifests: Sequence[Path] = ()


async def run_stack(settings: StackSettings, on_ready: Callable[[StackInfo], None]) -> None:
    """Run until cancelled, then leave no process behind."""
    folder = settings.folder.resolve()
    with _claimed(folder) as run_dir, contextlib.ExitStack() as cleanup:
        stack = _Stack(settings, run_dir, cleanup)
        info, loops = await stack.start()

        async def announce() -> None:
            await stack.until_nodes_report(ServerClient(info.server))
            await stack.register_webhook()
            await stack.apply_manifests()
            draft = run_dir / STACK_FILE
            draft.write_bytes(msgspec.json.format(encode(info)) + b"\n")
            draft.replace(folder / STACK_FILE)
            on_ready(info)
            await stack.restart_the_fallen()

        volumes = partial(provision_volumes, Path(info.kubeconfig))
        await supervise(loops | {"children": announce, "volumes": volumes})


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[Path]:
    """Lock the folder, and give an empty one inside it. The logs stay after the stack ends."""
    run_dir = folder / RUN_DIR
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "gpubus.lock").open("w")
    except OSError as error:
        raise UsageError(
            f"--dir: cannot write to {folder} ({error.strerror}); choose another"
        ) from error
    with lock:
        if not install.try_lock(lock.fileno()):
            raise GpubusError(f"a stack is running in {folder}; stop it, or choose another --dir")
        (folder / STACK_FILE).unlink(missing_ok=True)
        shutil.rmtree(run_dir, ignore_errors=True)
        run_dir.mkdir(mode=0o700)
        try:
            yield run_dir
        finally:
            (folder / STACK_FILE).unlink(missing_ok=True)
            for data in ("etcd", "kafka"):
                shutil.rmtree(run_dir / data, ignore_errors=True)


@dataclass(eq=False)
class _Stack:
    settings: StackSettings
    run_dir: Path
    cleanup: contextlib.ExitStack
    children: list[Child] = field(default_factory=list)

    async def start(self) -> tuple[StackInfo, dict[str, Loop]]:
        """Start the children. Returns what is left to run in this process."""
        settings = self.settings
        binaries = await install.kubernetes_bin()
        plane = ControlPlane(binaries, self.run_dir)
        self._launch(plane.etcd())
        api_server = self._launch(plane.api_server())
        kafka = await self._kafka() if settings.over_kafka else None
        await api_server.wait_until(plane.ready)
        await install_custom_resources(plane.kubeconfig)
        ports = settings.external or Ports(free_port(), free_port(), free_port())
        url, routing = f"http://{HOST}:{ports.server}", settings.server.webhook_routing
        self.register_webhook = partial(
            register_webhook, plane.kubeconfig, ports.webhook, plane.cert_file, url, routing
        )
        self._launch(plane.default_scheduler())
        self._launch(plane.scheduler(url))
        self._launch(plane.controllers(*VOLUME_CONTROLLERS))
        loops: dict[str, Loop] = {}
        if kafka is None:
            loops = self._in_this_process(plane, ports)
        else:
            (self.run_dir / NODE_FILE).write_bytes(encode(settings.nodes))
            if settings.external is None:
                self._launch_server_and_agents(kafka, ports)
        self.kubectl = plane.write_kubectl()
        info = StackInfo(
            kubeconfig=str(plane.kubeconfig),
            server=url,
            kafka=kafka.address if kafka else None,
            kubectl=str(binaries / "kubectl"),
            faults=f"http://{HOST}:{ports.faults}",
        )
        return info, loops

    def _in_this_process(self, plane: ControlPlane, ports: Ports) -> dict[str, Loop]:
        server = replace(
            self.settings.server,
            kubeconfig=plane.kubeconfig,
            host=HOST,
            port=ports.server,
            webhook=WebhookSettings(ports.webhook, plane.cert_file, plane.key_file),
            election=None,  # No other server could read this bus.
            mirror_namespace=NAMESPACE,
        )
        bus, nodes, unit = MemoryBus(), self.settings.nodes, server.gpushare_unit
        pools = load_pools(server.pool_file) if server.pool_file else ()
        return {
            "server": partial(serve, server, bus),
            "nodes": partial(run_fleet, nodes, plane.kubeconfig, bus, ports.faults, unit, pools),
        }

    def _launch_server_and_agents(self, kafka: KafkaSettings, ports: Ports) -> None:
        server = self.settings.server
        serving = server_command(self.run_dir, kafka, ports, str(server.policy))
        self._launch_own("server", *serving, *server.arguments())
        unit = f"--gpushare-unit={server.gpushare_unit}"
        pools = [f"--node-pools={server.pool_file}"] if server.pool_file else []
        self._launch_own("agents", *agents_command(self.run_dir, kafka, ports), unit, *pools)

    async def until_nodes_report(self, server: ServerClient) -> None:
        deadline = time.monotonic() + _READY_WITHIN_S
        wanted = {node.name for node in self.settings.nodes}
        while True:
            for child in self.children:
                if child.exit_code is not None:
                    raise child.failure(f"exited with status {child.exit_code}")
            try:
                missing = wanted - {node.name for node in await server.nodes() if node.alive}
                if not missing and (await server.fetch("/v1/status", Status)).has_leader:
                    return
                cause = f"{len(missing)} nodes have not reported" if missing else "nobody leads"
            except GpubusError as error:
                cause = str(error)
            if time.monotonic() > deadline:
                raise GpubusError(f"the stack did not get ready ({cause}); see {self.run_dir}")
            await asyncio.sleep(0.2 + len(wanted) / 1000)

    async def apply_manifests(self) -> None:
        for path in self.settings.manifests:
            command: list[str | Path] = [self.kubectl, "apply", f"--filename={path}"]
            with Child("kubectl-apply", command, self.run_dir, env={}) as kubectl:
                await kubectl.finish()

    async def restart_the_fallen(self) -> None:
        """Restart a child that ends, as a kubelet would, so that users can try killing one."""
        crashes: dict[str, list[float]] = {}
        while True:
            await asyncio.sleep(0.5)
            for child in self.children:
                if child.exit_code is not None:
                    now = time.monotonic()
                    recent = [at for at in crashes.get(child.name, ()) if now - at < 60]
                    if len(recent) >= _CRASHES_PER_MINUTE:
                        raise child.failure("keeps exiting")
                    crashes[child.name] = [*recent, now]
                    log.warning("%s exited with status %d; restarting", child.name, child.exit_code)
                    child.start()

    async def _kafka(self) -> KafkaSettings:
        address = self.settings.kafka_address
        if address is None:
            broker = Broker(self.run_dir)
            await self._launch(await broker.prepare()).wait_until(broker.ready)
            address = broker.address
        kafka = KafkaSettings(address=address, topic_prefix=self.settings.topic_prefix)
        await ensure_topics(kafka)
        return kafka

    def _launch_own(self, name: str, *arguments: str) -> None:
        # Settings meant for a production server must not reach this one.
        env = {key: value for key, value in os.environ.items() if not key.startswith("GPUBUS_")}
        self._launch(Child(name, [sys.executable, "-m", "gpubus", *arguments], self.run_dir, env))

    def _launch(self, child: Child) -> Child:
        self.cleanup.callback(child.stop)
        self.children.append(child)
        child.start()
        return child
