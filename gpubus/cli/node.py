"""The commands that run on a GPU node. Each imports its half only when it runs."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

from gpubus.cli.options import Kubeconfig, flag
from gpubus.cli.running import KafkaFlags, Level, run_on_kafka, run_until_signal
from pipeline.assignment import LONGEST_BIND_S
from pipeline.errors import UsageError
from pipeline.events import DEFAULT_SLOTS, Mode
from pipeline.manifests import GpushareUnit

MpsDir = Annotated[Path, flag("mps-dir", "The MPS daemon's folder, at its path on the host.")]
MpsControl = Annotated[str, flag("mps-control", "NVIDIA's MPS control program.")]
_MPS_DIR = Path("/run/gpubus/mps")
_MPS_CONTROL = "nvidia-cuda-mps-control"


def agent(
    kafka: KafkaFlags,
    *,
    node: Annotated[str, flag("node", "This node's name in Kubernetes.")],
    mode: Annotated[
        Mode, flag("mode", "observe: NVIDIA's plugin stays, and gives out whole cards.")
    ] = "share",
    slots: Annotated[
        int, flag("slots", "Most containers on one card.", min=1, max=1024)
    ] = DEFAULT_SLOTS,
    kubelet_dir: Annotated[
        Path, flag("kubelet-dir", "The kubelet's root folder, which holds pod-resources.")
    ] = Path("/var/lib/kubelet"),
    assume_memory_mib: Annotated[
        int | None, flag("assume-memory-mib", "Size of cards that report none.", min=1)
    ] = None,
    exclude_model: Annotated[
        list[str] | None,
        flag("exclude-model", "Leave out cards with these words in their model. Repeatable."),
    ] = None,
    heartbeat_seconds: Annotated[
        float, flag("heartbeat-seconds", "Keep it within a third of the lease.", min=0.1, max=60)
    ] = 2.0,
    kubeconfig: Kubeconfig = None,
    state_dir: Annotated[
        Path, flag("state-dir", "Keeps faults and tickets across restarts of the agent.")
    ] = Path("/var/lib/gpubus"),
    quiet_seconds: Annotated[
        float, flag("quiet-seconds", "Calm after which a transient fault may clear.", min=0)
    ] = 300.0,
    gpushare_unit: Annotated[
        GpushareUnit | None,
        flag(
            "gpushare-unit", "Where gpushare's plugin was: the unit to offer; by default its own."
        ),
    ] = None,
    cdi_kind: Annotated[
        str | None, flag("cdi-kind", "Give cards as CDI devices of a kind, such as nvidia.com/gpu.")
    ] = None,
    use_mps: Annotated[
        bool, flag("mps", "Hold shares to their limits. It needs `gpubus mps` on the node.")
    ] = False,
    mps_dir: MpsDir = _MPS_DIR,
    mps_control: MpsControl = _MPS_CONTROL,
    log_level: Level = "info",
    device_plugin_dir: Annotated[
        Path | None, flag("device-plugin-dir", "The folder of the device plugins' sockets.")
    ] = None,
    host_root: Annotated[
        Path | None, flag("host-root", "The node's /, to hand cards over as its runtime needs.")
    ] = None,
    runtime_socket: Annotated[
        str | None, flag("runtime-socket", "The container runtime's, if it is in no usual place.")
    ] = None,
    driver_root: Annotated[
        str | None, flag("driver-root", "With no toolkit, as on GKE: the driver's folder to mount.")
    ] = None,
    driver_limits: Annotated[
        bool,
        flag(
            "driver-limits",
            "Have the driver limit each share's memory, where it can.",
            " /--no-driver-limits",
        ),
    ] = True,
    bind_deadline_seconds: Annotated[
        float,
        flag(
            "bind-deadline-seconds", "A stop waits that out; the default suits any server.", min=0
        ),
    ] = LONGEST_BIND_S,
    holder: Annotated[
        bool, flag("holder", "`python -m gpubus.holder` runs beside it, so a crash fails no pod.")
    ] = False,
) -> None:
    """Publish this node's GPUs and their use, and hand each container its share."""
    import pynvml

    from agents.agent import AgentSettings
    from agents.delivery.routes import DeliverySettings
    from agents.mps import Mps
    from agents.node import NodeSettings, run_node
    from agents.plugin.answer import AnswerSettings

    if mode == "observe" and exclude_model:
        raise UsageError("--exclude-model needs --mode share: NVIDIA's plugin would give them out")
    if not re.fullmatch(r"[a-z0-9][-a-z0-9.]{0,252}", node):
        raise UsageError(f"--node: {node!r} cannot name a node; copy it from `kubectl get nodes`")
    if cdi_kind is not None and not re.fullmatch(r"[A-Za-z][\w.-]*/[A-Za-z][\w.-]*", cdi_kind):
        raise UsageError(f"--cdi-kind: {cdi_kind!r} is not a kind; write it as nvidia.com/gpu")
    if mode == "observe" and (use_mps or cdi_kind):
        raise UsageError("--mps and --cdi-kind do nothing in observe mode; use --mode share")
    if mode == "observe" and holder:
        raise UsageError("--holder needs --mode share: in observe mode NVIDIA's plugin stays")
    if cdi_kind == "runtime.nvidia.com/gpu":
        raise UsageError(
            f"--cdi-kind: no spec has {cdi_kind}, so nothing would start; leave it out"
        )
    if host_root is None and (runtime_socket or driver_root):
        raise UsageError(
            "--runtime-socket and --driver-root need the node's files; give --host-root"
        )
    if cdi_kind and driver_root:
        raise UsageError("--cdi-kind and --driver-root are two ways to hand cards over; give one")
    delivery = None
    if host_root:
        delivery = DeliverySettings(host_root, runtime_socket, cdi_kind, driver_root, driver_limits)
    settings = NodeSettings(
        agent=AgentSettings(
            node=node, mode=mode, slots_per_card=slots, heartbeat_s=heartbeat_seconds
        ),
        kubelet_dir=kubelet_dir,
        state_dir=state_dir,
        kubeconfig=kubeconfig,
        assumed_memory_mib=assume_memory_mib,
        excluded_models=tuple(exclude_model or ()),
        quiet_s=quiet_seconds,
        plugin_dir=device_plugin_dir,
        delivery=delivery,
        bind_deadline_s=bind_deadline_seconds,
        gpushare_unit=gpushare_unit,
        holder=holder,
        answers=AnswerSettings(
            cdi_kind=cdi_kind,
            mps=Mps(mps_dir.absolute(), mps_control) if use_mps else None,
        ),
    )
    run_on_kafka(kafka, partial(run_node, settings, pynvml), log_level)


def mps(
    mps_dir: MpsDir = _MPS_DIR,
    mps_control: MpsControl = _MPS_CONTROL,
    multi_user: Annotated[
        bool,
        flag("multi-user", "Serve all users at once, where the driver can.", " /--no-multi-user"),
    ] = True,
    log_level: Level = "info",
) -> None:
    """Keep this node's MPS daemon running, for an agent that has --mps."""
    from agents.mps import Mps
    from agents.mps_daemon import supervise_daemon

    own = Mps(mps_dir.absolute(), mps_control)
    run_until_signal(partial(supervise_daemon, own, multi_user=multi_user), log_level)
