"""Chooses how cards reach containers on this node, and keeps that way open."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pynvml

from agents.admission import Bookings
from agents.blocking import BlockingCalls
from agents.delivery import ticket_specs
from agents.delivery.devices import DeviceNodes
from agents.delivery.host import Host
from agents.delivery.limits import DriverLimits
from agents.delivery.runtime import SOCKETS, Runtime, read_runtime, writable
from agents.delivery.spec import KIND, SpecFile
from agents.delivery.toolkit import Toolkit, find_toolkit
from agents.errors import HandoverError, ReadError, RefusedError
from agents.plugin.offers import BLANK, TICKET
from agents.plugin.wire import wire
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
    """NVIDIA's runtime is the default one, and reads the ticket or the cards' UUIDs."""
    MOUNTS = "mounts"
    """There is no toolkit, so the agent names the device nodes and the driver's folder."""


@dataclass(frozen=True)
class DeliverySettings:
    host_root: Path
    runtime_socket: str | None = None
    cdi_kind: str | None = None
    """The kind in a CDI spec that something other than the agent maintains."""
    driver_root: str | None = None
    driver_limits: bool = True


class _Setup(NamedTuple):
    runtime: Runtime
    toolkit: Toolkit
    nodes: DeviceNodes


class _Way(NamedTuple):
    route: Route
    by_ticket: bool
    """If not, the answer to Allocate must itself have the cards."""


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
        self._specs = ticket_specs.TicketSpecs(self._host)
        self._spec_dirs: set[str] = set()
        # Until a way is found the node is closed. A pod that comes all the same gets a ticket.
        self._way = _Way(Route.MOUNTS if settings.driver_root else Route.CDI, by_ticket=True)
        self._announced = False
        self._outage = Outage(log, "this node takes no GPU pods")
        self._no_spec = Outage(log, "no CDI spec is used, so a crash of the agent would fail pods")
        self._limits = DriverLimits(nvml, self._host)

    @property
    def trouble(self) -> str | None:
        """Why a container would not get its card."""
        return self._outage.cause

    @property
    def no_limit(self) -> str | None:
        """Why the driver would not hold a new pod to its share."""
        if not self._settings.driver_limits:
            return "the driver's limit is turned off"
        if self._limits.obstacle or self._limits.covers(self._plain_cards()):
            return self._limits.obstacle
        return "no card has been tried with a limit"

    async def limit(
        self, pod_uid: str, shares: Sequence[Share], bookings: Callable[[], Awaitable[Bookings]]
    ) -> None:
        """Has the driver hold a container's pod to its booking, on each card that is shared."""
        if uuids := self._limited(shares):
            try:
                booked = (await bookings()).get(pod_uid, {})
                sizes = {uuid: booked[uuid] for uuid in uuids if uuid in booked}
                await self._calls.run(lambda: self._limits.hold(pod_uid, sizes))
            except ReadError as error:
                raise HandoverError(str(error)) from error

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
            self._announced = False
            self._outage.failed(str(error))

    def blank_ticket(self) -> Any | None:
        """The answer that carries a ticket to the runtime, if it can take one."""
        route, by_ticket = self._way
        if not by_ticket:
            return None
        answer, name = wire.Answer(), f"{ticket_specs.KIND}={BLANK}"
        env = {TICKET: BLANK, ROUTE: route, _VISIBLE: "void"}
        if route is Route.VARIABLE:
            # Both ways, so that it holds whichever of them the runtime reads at a later start.
            env |= _name_to_runtime(answer, [name], reads_mounts=True)
        else:
            answer.cdi_devices.add(name=name)
        _set_variables(answer, env)
        return answer

    def ticket_files(self) -> dict[Path, str]:
        """The ticket in each spec that is on the node. Blocks."""
        return self._specs.files(tuple(self._spec_dirs))

    async def redeem(
        self,
        ticket: str,
        env: Mapping[str, str],
        mounts: Mapping[str, str],
        shares: Sequence[Share],
        devices: Devices,
    ) -> None:
        """Writes the spec through which the runtime turns this ticket into these devices."""

        def write(setup: _Setup) -> None:
            route, root = Route(env[ROUTE]), self._settings.driver_root
            folders = setup.runtime.cdi_dirs
            if route is Route.VARIABLE:
                folders = () if _variable_obstacle(setup) else setup.toolkit.cdi_dirs
            if not folders:
                raise RefusedError(
                    "the container would get no GPU, as the node's runtime has changed since it "
                    "was admitted; delete the pod"
                )
            if root:
                version, edits = ticket_specs.VERSION, [_bare_edits(setup.nodes, devices, root)]
            else:
                self._ensure_spec(setup, folders, devices)
                kind = self._settings.cdi_kind or KIND
                version, edits = self._specs.copied(folders, kind, devices)
            if self._limited(shares):
                # The hook has one size for all of a container's cards.
                edits = self._limits.for_container(edits, max(each.memory_mib for each in shares))
            variables = {**env, _VISIBLE: "void"}
            own = {
                "env": [f"{key}={value}" for key, value in variables.items()],
                "mounts": [ticket_specs.mount(*paths) for paths in mounts.items()],
            }
            self._specs.write(writable(folders), ticket, version, [*edits, own])

        await self._with_setup(write)

    async def add_to(self, answer: Any, devices: Devices) -> None:
        """Without a ticket, completes an answer that names its devices as `build_answer` does."""

        def add(setup: _Setup) -> None:
            # The kubelet admits no other pod meanwhile, so only `review` retries a failing toolkit.
            route = self._way.route
            if cause := self.trouble or (route is Route.VARIABLE and _variable_obstacle(setup)):
                raise ReadError(cause)
            env = {variable.key: variable.value for variable in answer.envs}
            env |= {ROUTE: route, _VISIBLE: "void"}
            _set_variables(answer, env | self._add_nodes(answer, route, setup, devices))

        await self._with_setup(add)

    async def verify(self, env: Mapping[str, str], devices: Devices) -> None:
        """Raises unless an answer without a ticket still gives these devices."""

        def check(setup: _Setup) -> None:
            route, nodes = env.get(ROUTE), setup.nodes.own(devices)
            if route == Route.CDI:
                self._open_cdi(setup, devices)
            elif route == Route.VARIABLE and (cause := _variable_obstacle(setup)):
                raise RefusedError(
                    f"the container would get no GPU, as {cause} by now; delete the pod"
                )
            if env.get(NODES, ",".join(nodes)) != ",".join(nodes):
                raise RefusedError("the driver has renumbered the container's GPU; delete the pod")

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
        socket = self._settings.runtime_socket
        try:
            self._runtime = await read_runtime(self._host, [socket] if socket else SOCKETS)
        except ReadError:
            # One that has answered before is restarting, and starts nothing meanwhile.
            if self._runtime is None and not self._settings.driver_root:
                raise
        return self._runtime or Runtime("any runtime")

    def _review(self, setup: _Setup) -> None:
        self._spec_dirs |= {*setup.runtime.cdi_dirs, *setup.toolkit.cdi_dirs}
        way = self._choose(setup)
        if not (self._announced and way == self._way):
            tickets = "with" if way.by_ticket else "without"
            log.info(
                "cards reach containers by %s, on %s, %s tickets",
                way.route,
                setup.runtime.name,
                tickets,
            )
        self._way, self._announced = way, True
        if self._settings.driver_limits:
            self._limits.review(self._plain_cards())

    def _plain_cards(self) -> dict[str, str]:
        return {card.uuid: card.uuid for card in self._cards() if not (card.mig or card.fault)}

    def _choose(self, setup: _Setup) -> _Way:
        if self._settings.driver_root:
            if not any((self._host / self._settings.driver_root).glob("lib*/libcuda.so*")):
                raise ReadError(
                    f"the node has no driver in {self._settings.driver_root}; correct --driver-root"
                )
            setup.nodes.common()
            return _Way(Route.MOUNTS, by_ticket=bool(setup.runtime.cdi_dirs))
        try:
            self._open_cdi(setup, {})
        except (ReadError, OSError) as error:
            if self._settings.cdi_kind or (_variable_obstacle(setup) and setup.runtime.cdi_dirs):
                raise
            if cause := _variable_obstacle(setup):
                raise ReadError(f"{cause}, and {error}") from error
            setup.nodes.common()
            if setup.runtime.cdi_dirs:
                self._no_spec.failed(str(error))
                return _Way(Route.VARIABLE, by_ticket=False)
            return _Way(Route.VARIABLE, by_ticket=self._nvidia_takes_tickets(setup))
        self._no_spec.over()
        return _Way(Route.CDI, by_ticket=True)

    def _nvidia_takes_tickets(self, setup: _Setup) -> bool:
        try:
            if not setup.toolkit.cdi_dirs:
                raise ReadError("NVIDIA's runtime takes no CDI names; set its mode to auto")
            self._ensure_spec(setup, setup.toolkit.cdi_dirs, {})
        except (ReadError, OSError) as error:
            self._no_spec.failed(str(error))
            return False
        self._no_spec.over()
        return True

    def _open_cdi(self, setup: _Setup, devices: Devices) -> None:
        if not (runtime := setup.runtime).cdi_dirs:
            raise ReadError(
                f"{runtime.name} has CDI off, so a container would get no GPU; turn it on, as "
                "`nvidia-ctk runtime configure --runtime=containerd --cdi.enabled` does"
            )
        self._ensure_spec(setup, runtime.cdi_dirs, devices)

    def _ensure_spec(self, setup: _Setup, folders: Sequence[str], devices: Devices) -> None:
        _, toolkit, nodes = setup
        if not self._settings.cdi_kind:
            wanted, common = self._plain_cards() | dict(devices), nodes.common()
            own = {uuid: [*common, *nodes.own({uuid: card})] for uuid, card in wanted.items()}
            # One card that has failed can make the toolkit fail for all.
            only = wanted if any(card.fault for card in self._cards()) else ()
            self._spec.ensure(writable(folders), toolkit, own, only)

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
        names = [kind + uuid for uuid in devices]
        return env | _name_to_runtime(answer, names, setup.toolkit.reads_mounts)

    def _limited(self, shares: Sequence[Share]) -> list[str]:
        """The cards that take a limit, of which these shares are less than the whole."""
        usable = {card.uuid: card.usable_mib for card in self._cards()}
        parts = (s.uuid for s in shares if not s.mig and s.memory_mib != usable.get(s.uuid))
        return [uuid for uuid in parts if self._limits.covers([uuid])]


def _name_to_runtime(answer: Any, names: Sequence[str], reads_mounts: bool) -> dict[str, str]:
    """Names devices to NVIDIA's runtime, by UUID or by CDI name. Returns the variable."""
    for name in names if reads_mounts else ():
        path = f"{_AS_MOUNTS}/cdi/{name}" if "=" in name else f"{_AS_MOUNTS}/{name}"
        answer.mounts.add(container_path=path, host_path="/dev/null", read_only=True)
    return {_VISIBLE: ",".join(names)}


def _set_variables(answer: Any, env: Mapping[str, str]) -> None:
    del answer.envs[:]
    for key, value in env.items():
        answer.envs.add(key=key, value=value)


def _bare_edits(nodes: DeviceNodes, devices: Devices, driver_root: str) -> ticket_specs.Edits:
    """All that a container needs of a node that has no toolkit."""
    paths = (*nodes.common(), *nodes.own(devices))
    return {
        "deviceNodes": [{"path": path, "permissions": "rw"} for path in paths],
        "mounts": [ticket_specs.mount(_DRIVER_IN_CONTAINER, driver_root, read_only=True)],
    }


def _variable_obstacle(setup: _Setup) -> str | None:
    if not setup.runtime.nvidia_by_default:
        return "NVIDIA's runtime is not the default one"
    if not (setup.toolkit.reads_variable or setup.toolkit.reads_mounts):
        return f"NVIDIA's runtime ignores {_VISIBLE}"
    return None
