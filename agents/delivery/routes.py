"""Chooses how cards reach containers on this node, and keeps that way open."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pynvml

from agents.blocking import BlockingCalls
from agents.delivery import limits
from agents.delivery.devices import DeviceNodes
from agents.delivery.host import Host
from agents.delivery.runtime import SOCKETS, Runtime, read_runtime
from agents.delivery.spec import KIND, SpecFile
from agents.delivery.toolkit import Toolkit, find_toolkit
from agents.errors import HandoverError, ReadError
from pipeline.assignment import Share
from pipeline.errors import describe
from pipeline.events import Card
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

Devices = Mapping[str, str]
"""The card of each device, by UUID. A card that is not in MIG mode is its own device."""

ROUTE = "GPUBUS_HANDOVER"
NODES = "GPUBUS_DEVICE_NODES"
"""Kept in the kubelet's checkpoint, so that each start can check that they still hold."""
_VISIBLE = "NVIDIA_VISIBLE_DEVICES"
_AS_MOUNTS = "/var/run/nvidia-container-devices"
_DRIVER_IN_CONTAINER = "/usr/local/nvidia"
_REVIEW_S = 5.0
_TIMEOUT_S = 35.0


class Route(StrEnum):
    CDI = "cdi"
    """The runtime adds the devices that a CDI spec lists."""
    VARIABLE = "variable"
    """NVIDIA's runtime is the default one, and reads the cards' UUIDs."""
    MOUNTS = "mounts"
    """There is no toolkit, so the answer itself has the nodes and the driver's folder."""


@dataclass(frozen=True)
class DeliverySettings:
    host_root: Path
    runtime_socket: str | None = None
    cdi_kind: str | None = None
    """The kind in a CDI spec that something other than the agent maintains."""
    driver_root: str | None = None
    driver_limits: bool = False


class _Setup(NamedTuple):
    runtime: Runtime
    toolkit: Toolkit
    nodes: DeviceNodes


class Delivery:
    def __init__(
        self, settings: DeliverySettings, nvml: Any, cards: Callable[[], Sequence[Card]]
    ) -> None:
        self._settings = settings
        self._nvml = nvml
        self._cards = cards
        self._host = Host(settings.host_root)
        self._spec = SpecFile(self._host)
        self._calls = BlockingCalls("NVIDIA's toolkit", _TIMEOUT_S)
        self._runtime: Runtime | None = None
        self._route: Route | None = None
        self._outage = Outage(log, "this node takes no GPU pods")
        self._no_spec = Outage(log, "CDI is on, but is not used")
        self._unlimited = Outage(log, "--driver-limits is not used")

    @property
    def trouble(self) -> str | None:
        """Why a container would not get its card."""
        return self._outage.cause

    async def run(self) -> None:
        with contextlib.closing(self._calls):
            while True:
                await asyncio.sleep(_REVIEW_S)
                await self.review()

    async def review(self) -> None:
        try:
            await self._with_setup(self._review)
            self._outage.over()
        except HandoverError as error:
            self._route = None
            self._outage.failed(str(error))

    async def add_to(
        self, answer: Any, shares: Sequence[Share], uuids: Sequence[str], *, whole: bool
    ) -> None:
        """Completes an answer that names its devices only as `build_answer` does."""
        devices = {uuid: share.uuid for uuid, share in zip(uuids, shares, strict=True)}

        def add(setup: _Setup) -> None:
            # The kubelet admits no other pod meanwhile, so only `review` retries a failing toolkit.
            settled = self._no_spec.cause and not _variable_obstacle(setup)
            route = Route.VARIABLE if settled else self._choose(setup)
            env = {variable.key: variable.value for variable in answer.envs}
            env |= {ROUTE: route, _VISIBLE: "void"}
            if route is not Route.CDI:
                env |= self._add_nodes(answer, route, setup, devices)
            elif not self._settings.cdi_kind:
                for uuid in uuids:
                    answer.cdi_devices.add(name=f"{KIND}={uuid}")
            if not (whole or shares[0].mig) and self._can_limit(route, uuids):
                # The hook has one size for all of a container's cards.
                size = max(share.memory_mib for share in shares)
                env |= dict.fromkeys(limits.VARIABLES, str(size))
            del answer.envs[:]
            for key, value in env.items():
                answer.envs.add(key=key, value=value)

        await self._with_setup(add)

    async def verify(self, env: Mapping[str, str], devices: Devices) -> None:
        """Raises unless an answer that the kubelet has kept still gives these devices."""

        def check(setup: _Setup) -> None:
            route, nodes = env.get(ROUTE), setup.nodes.own(devices)
            if route == Route.CDI:
                self._open_cdi(setup, devices)
            elif route == Route.VARIABLE and (cause := _variable_obstacle(setup)):
                raise ReadError(
                    f"the container would get no GPU, as {cause} by now; delete the pod"
                )
            if env.get(NODES, ",".join(nodes)) != ",".join(nodes):
                raise ReadError("the driver has renumbered the container's GPU; delete the pod")

        if ROUTE in env:  # Without it the answer came from an agent that had no --host-root.
            await self._with_setup(check)

    async def _with_setup(self, work: Callable[[_Setup], None]) -> None:
        def run(runtime: Runtime) -> None:
            toolkit = find_toolkit(self._host, runtime)
            dev_root = PurePosixPath("/") if self._settings.driver_root else toolkit.dev_root
            work(_Setup(runtime, toolkit, DeviceNodes(self._nvml, self._host, dev_root)))

        try:
            runtime = await self._read_runtime()
            await self._calls.run(lambda: run(runtime))
        except ReadError as error:
            raise HandoverError(str(error)) from error
        except pynvml.NVMLError as error:
            raise HandoverError(
                f"NVML failed ({error}); check the driver with nvidia-smi"
            ) from error
        except OSError as error:
            raise HandoverError(
                f"cannot use the node's files ({describe(error)}); check --host-root, and run the "
                "agent privileged"
            ) from error

    async def _read_runtime(self) -> Runtime:
        if self._settings.driver_root:
            return Runtime("any runtime")
        socket = self._settings.runtime_socket
        try:
            self._runtime = await read_runtime(self._host, [socket] if socket else SOCKETS)
        except ReadError:
            if self._runtime is None:  # Otherwise it is restarting, and starts nothing meanwhile.
                raise
        return self._runtime

    def _review(self, setup: _Setup) -> None:
        route = self._choose(setup)
        if route != self._route:
            log.info("cards reach containers by %s, on %s", route, setup.runtime.name)
        self._route = route
        self._can_limit(route, list(self._plain_cards()))

    def _plain_cards(self) -> dict[str, str]:
        return {card.uuid: card.uuid for card in self._cards() if not (card.mig or card.fault)}

    def _choose(self, setup: _Setup) -> Route:
        if self._settings.driver_root:
            if not any((self._host / self._settings.driver_root).glob("lib*/libcuda.so*")):
                raise ReadError(
                    f"the node has no driver in {self._settings.driver_root}; correct --driver-root"
                )
            setup.nodes.common()
            return Route.MOUNTS
        try:
            self._open_cdi(setup, {})
        except (ReadError, OSError) as error:
            if self._settings.cdi_kind or (_variable_obstacle(setup) and setup.runtime.cdi_dir):
                raise
            if cause := _variable_obstacle(setup):
                raise ReadError(f"{cause}, and {error}") from error
            setup.nodes.common()
            if setup.runtime.cdi_dir:
                self._no_spec.failed(str(error))
            return Route.VARIABLE
        self._no_spec.over()
        return Route.CDI

    def _open_cdi(self, setup: _Setup, devices: Devices) -> None:
        runtime, toolkit, nodes = setup
        if runtime.cdi_dir is None:
            raise ReadError(
                f"{runtime.name} has CDI off, so a container would get no GPU; turn it on, as "
                "`nvidia-ctk runtime configure --runtime=containerd --cdi.enabled` does"
            )
        if not self._settings.cdi_kind:
            wanted, common = self._plain_cards() | dict(devices), nodes.common()
            own = {uuid: [*common, *nodes.own({uuid: card})] for uuid, card in wanted.items()}
            # One card that has failed can make the toolkit fail for all.
            only = wanted if any(card.fault for card in self._cards()) else ()
            self._spec.ensure(runtime.cdi_dir, toolkit, own, only)

    def _add_nodes(
        self, answer: Any, route: Route, setup: _Setup, devices: Devices
    ) -> dict[str, str]:
        """systemd takes away, at its next reload, the nodes that only NVIDIA's hook has added."""
        own = setup.nodes.own(devices)
        for node in (*setup.nodes.common(), *own):
            host_path = str(setup.nodes.on_host(node))
            answer.devices.add(container_path=node, host_path=host_path, permissions="rw")
        env = {NODES: ",".join(own)}
        if route is Route.MOUNTS:
            driver = self._settings.driver_root
            answer.mounts.add(container_path=_DRIVER_IN_CONTAINER, host_path=driver, read_only=True)
            return env
        # The runtime resolves this kind by itself, with no spec.
        kind = "runtime.nvidia.com/gpu=" if setup.toolkit.cdi_mode else ""
        for uuid in devices if setup.toolkit.reads_mounts else ():
            path = f"{_AS_MOUNTS}/cdi/{kind}{uuid}" if kind else f"{_AS_MOUNTS}/{uuid}"
            answer.mounts.add(container_path=path, host_path="/dev/null", read_only=True)
        return env | {_VISIBLE: ",".join(kind + uuid for uuid in devices)}

    def _can_limit(self, route: Route, uuids: Sequence[str]) -> bool:
        if not (self._settings.driver_limits and uuids):
            return False
        for uuid in uuids:
            cause = limits.driver_obstacle(self._nvml, self._host, uuid)
            if not (route is Route.CDI and self._spec.can_limit(uuid)):
                cause = cause or "it needs the agent's own CDI spec, and toolkit 1.20.1 or later"
            if cause:
                self._unlimited.failed(cause)
                return False
        self._unlimited.over()
        return True


def _variable_obstacle(setup: _Setup) -> str | None:
    if not setup.runtime.nvidia_by_default:
        return "NVIDIA's runtime is not the default one"
    if not (setup.toolkit.reads_variable or setup.toolkit.reads_mounts):
        return f"NVIDIA's runtime ignores {_VISIBLE}"
    return None
