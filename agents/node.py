"""Wires up `gpubus agent`."""

import contextlib
import logging
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agents._dra import DraGuard
from agents.agent import Agent, AgentSettings
from agents.clearances import Clearances
from agents.errors import ReadError
from agents.fault_file import BOOT_ID, FaultFile
from agents.health import QUIET_S, Health
from agents.kubelet import KubeletChannel
from agents.nvml import NvmlReader
from agents.plugin.answer import AnswerSettings
from agents.plugin.checkpoint import knows_resource
from agents.plugin.handover import Handover
from agents.plugin.registration import Registration, refuse_rivals
from agents.plugin.service import PluginService
from agents.plugin.stand_in import GpushareStandIn
from agents.plugin.wire import FOLDER
from agents.pod_resources import SOCKET
from agents.processes import ProcFs
from pipeline.bus.base import Bus
from pipeline.errors import UsageError
from pipeline.kube.client import KubeClient
from pipeline.manifests import GPUSHARE_MEMORY
from pipeline.tasks import Loop, supervise

log = logging.getLogger(__name__)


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


async def run_node(settings: NodeSettings, library: Any, bus: Bus) -> None:
    """Run until cancelled. `library` is the `pynvml` module."""
    name, sharing = settings.agent.node, settings.agent.mode == "share"
    plugins, socket = settings.kubelet_dir / FOLDER, settings.kubelet_dir / SOCKET
    if sharing:
        refuse_rivals(plugins)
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
            # A channel of its own, since a failed call closes one under its other callers.
            handover = Handover(
                name,
                plugins,
                channel(),
                api,
                lambda: agent.cards,
                nvml.partitioner,
                settings.answers,
            )
            slots_per_card = settings.agent.slots_per_card
            service = PluginService(handover, lambda: len(agent.cards) * slots_per_card)
            registration, dra = Registration(plugins, service), DraGuard(api, name)
            await dra.check()
            loops["DRA"] = dra.run
            agent.precondition = registration.require
            loops["device plugin"] = registration.run
            if knows_resource(plugins, GPUSHARE_MEMORY):
                stand_in = GpushareStandIn(
                    lambda: agent.cards, settings.answers.gpushare_unit, handover.require_slot
                )
                loops["gpushare's resource"] = Registration(plugins, stand_in).run
        if not proc.sees_host:
            log.warning("GPU memory cannot be attributed to pods; run the agent with hostPID: true")
        await supervise(loops)
