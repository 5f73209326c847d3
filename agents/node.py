"""Wires up `gpubus agent`."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from agents.agent import Agent, AgentSettings
from agents.clearances import Clearances
from agents.closing import PATIENCE_S, close_node
from agents.delivery.routes import Delivery, DeliverySettings
from agents.dra import DraGuard
from agents.errors import ReadError
from agents.fault_file import BOOT_ID, FaultFile
from agents.health import QUIET_S, Health
from agents.kubelet import KubeletChannel
from agents.lookout import Lookout
from agents.nvml import NvmlReader
from agents.plugin.answer import AnswerSettings
from agents.plugin.checkpoint import gpushare_unit, knows_resource
from agents.plugin.desk import Desk
from agents.plugin.handover import Handover
from agents.plugin.holder import Holder
from agents.plugin.line import answering
from agents.plugin.registration import keep_refusing_other_plugins, refuse_other_plugins
from agents.plugin.tickets import Tickets
from agents.plugin.wire import FOLDER
from agents.pod_resources import SOCKET
from agents.processes import ProcFs
from pipeline.assignment import LONGEST_BIND_S
from pipeline.bus.base import Bus
from pipeline.errors import GpubusError, UsageError
from pipeline.kube.client import KubeClient
from pipeline.manifests import GPUSHARE_MEMORY, GpushareUnit
from pipeline.protection import Protection
from pipeline.tasks import Loop, supervise, until_first, wait_at_most

log = logging.getLogger(__name__)

_KUBELET_DIR = Path("/var/lib/kubelet")
_STATUS_FILE = "status"
_LAST_TICKETS_S = 5.0
"""At least. Tickets also get the time that the closing of the node has left over."""


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    agent: AgentSettings
    kubelet_dir: Path
    state_dir: Path
    kubeconfig: Path | None = None
    assumed_memory_mib: int | None = None
    excluded_models: tuple[str, ...] = ()
    quiet_s: float = QUIET_S
    answers: AnswerSettings = field(default_factory=AnswerSettings)
    plugin_dir: Path | None = None
    delivery: DeliverySettings | None = None
    """Without it the agent cannot see how the runtime is set up, and takes it on trust."""
    bind_deadline_s: float = LONGEST_BIND_S
    gpushare_unit: GpushareUnit | None = None
    """By default, the unit of the gpushare plugin in the kubelet's checkpoint."""
    holder: bool = False
    """Whether the holder is a process of its own. If not, it ends with the agent."""


async def run_node(settings: NodeSettings, library: Any, bus: Bus) -> None:
    """Run until cancelled, and then until the node is closed. `library` is `pynvml`."""
    name, sharing = settings.agent.node, settings.agent.mode == "share"
    plugins, socket = _plugin_dir(settings), settings.kubelet_dir / SOCKET
    if sharing:
        refuse_other_plugins(plugins)
    health = Health(FaultFile(settings.state_dir), BOOT_ID.read_text().strip(), settings.quiet_s)
    proc = ProcFs()
    nvml = NvmlReader(
        library,
        assumed_memory_mib=settings.assumed_memory_mib,
        proc=proc,
        health=health,
        read_sysfs=Path.read_text,
        excluded_models=settings.excluded_models,
    )
    async with contextlib.AsyncExitStack() as stack:

        def channel() -> KubeletChannel:
            opened = KubeletChannel(socket)
            stack.push_async_callback(opened.aclose)
            return opened

        agent = Agent(settings.agent, bus, nvml, channel())
        stack.callback(agent.close)
        agent.status_file = settings.state_dir / _STATUS_FILE
        with contextlib.suppress(ReadError):  # A machine with no driver is told that first.
            await agent.read_cards(time.monotonic())
        loops: dict[str, Loop] = {"reports": agent.run}
        try:
            api = await stack.enter_async_context(KubeClient.connect(settings.kubeconfig))
        except UsageError as error:
            if sharing or settings.kubeconfig:
                raise
            log.warning("`gpubus uncordon` cannot clear this node's faults: %s", error)
        else:
            agent.clearances = Clearances(api, name)
        if sharing:
            delivery = None
            if settings.delivery:
                delivery = Delivery(settings.delivery, library, lambda: agent.cards)
                await delivery.review()
                agent.obstacle = lambda: delivery.trouble
                loops["delivery"] = delivery.run
            else:
                log.warning(
                    "nothing checks that containers get their cards; give the agent --host-root"
                )
            unit = settings.gpushare_unit or gpushare_unit(plugins)
            # A channel of its own, since a failed call closes one under its other callers.
            handover = Handover(
                name,
                plugins,
                channel(),
                api,
                lambda: agent.cards,
                nvml.partitioner,
                replace(settings.answers, gpushare_unit=unit),
                delivery=delivery,
                driver=lambda: agent.driver,
                tickets=Tickets(settings.state_dir),
            )
            await handover.tidy()
            lookout = Lookout(
                library, proc, lambda: agent.cards, handover.bookings, agent.measure_now
            )
            agent.limits = partial(_limits, delivery, settings.answers)
            if proc.sees_host:
                handover.guards.append(lambda own: lookout.await_room(own.pod_uid, own.shares))
                loops["lookout"] = lookout.run
            stands_in = knows_resource(plugins, GPUSHARE_MEMORY)
            desk = Desk(handover, settings.agent.slots_per_card, stands_in)
            dra = DraGuard(api, name)
            await dra.check()
            agent.precondition, agent.refused = desk.require, handover.refused
            loops |= {"DRA": dra.run, "tickets": handover.run}
            if settings.holder:
                await stack.enter_async_context(answering(settings.state_dir, desk.ask))
                loops["other plugins"] = partial(keep_refusing_other_plugins, plugins)
            else:
                loops["holder"] = Holder(plugins, desk.ask).run
        if not proc.sees_host:
            log.warning("GPU memory cannot be attributed to pods; run the agent with hostPID: true")
        running = asyncio.ensure_future(supervise(loops))
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            if sharing and await desk.turns_out_watched():
                ends = time.monotonic() + settings.bind_deadline_s + PATIENCE_S + _LAST_TICKETS_S
                closing = close_node(agent, handover.awaited, settings.bind_deadline_s)
                await until_first(running, closing)
                await wait_at_most(ends - time.monotonic(), handover.serve_the_waiting())
            raise
        except GpubusError:  # The cards may be somebody else's to give out.
            if sharing and settings.holder:
                await desk.withdraw()
            raise
        finally:
            running.cancel()
            await asyncio.wait([running])


def _limits(delivery: Delivery | None, answers: AnswerSettings) -> tuple[str | None, str | None]:
    cause = delivery.no_limit if delivery else "the agent has no --host-root"
    if cause is None:
        return Protection.DRIVER, None
    return Protection.MPS if answers.mps else None, cause


def _plugin_dir(settings: NodeSettings) -> Path:
    """The plugins' folder. A kubelet's --root-dir does not move it, but a mount can."""
    beside = settings.kubelet_dir / FOLDER
    unmoved = not beside.is_dir() and (_KUBELET_DIR / FOLDER).is_dir()
    return settings.plugin_dir or (_KUBELET_DIR / FOLDER if unmoved else beside)
