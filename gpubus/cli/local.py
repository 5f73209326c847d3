"""`gpubus up`, `gpubus fault`, and the process that holds a Kafka stack's simulated nodes."""

import shlex
from datetime import UTC
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from gpubus.cli.options import Flags, GpushareUnitFlag, StackDir, flag
from gpubus.cli.running import KafkaFlags, Level, TopicPrefix, run_on_kafka, run_until_signal
from gpubus.server_settings import ServerSettings
from gpubus.stack_file import DEFAULT_DIR, StackInfo, read_stack_file
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import GpubusError, UsageError
from pipeline.events import decode

_DEFAULT_NODES = Path(__file__).parent.parent / "local" / "nodes.yaml"
_NOT_LOCAL = ("kubeconfig", "host", "port", "mirror_namespace", "allow_scale_down")


def up(
    server: Annotated[ServerSettings, Flags(ServerSettings, without=_NOT_LOCAL)],
    nodes: Annotated[
        Path | None, flag("nodes", "Node YAML, or an openb node CSV. Three nodes by default.")
    ] = None,
    bus: Annotated[
        Literal["memory", "kafka"] | None, flag("bus", "memory, unless --kafka is given.")
    ] = None,
    kafka: Annotated[str | None, flag("kafka", "Use this broker instead of starting one.")] = None,
    topic_prefix: TopicPrefix = KafkaSettings.topic_prefix,
    folder: StackDir = DEFAULT_DIR,
    log_level: Level = "warning",
    apply: Annotated[
        list[Path] | None, flag("apply", "A manifest to apply before it is ready.", exists=True)
    ] = None,
    external_ports: Annotated[
        str | None,
        flag(
            "external-ports",
            "Start neither the server nor the agents, and expect them on these ports.",
            metavar="SERVER,WEBHOOK,FAULTS",
        ),
    ] = None,
) -> None:
    """Run a real control plane with simulated GPU nodes, until Ctrl-C."""
    from gpubus.client.discovery import Access
    from gpubus.console.app import serving
    from gpubus.inputs.nodes import load_nodes
    from gpubus.inputs.pools import load_pools

    if external_ports is not None and kafka is None:
        raise UsageError("--external-ports: those processes need a known broker; add --kafka")
    if kafka is not None and bus == "memory":
        raise UsageError("--kafka and --bus memory exclude each other; drop one")
    topics = KafkaSettings(address=kafka or "localhost:9092", topic_prefix=topic_prefix)
    if server.pool_file:
        load_pools(server.pool_file)  # Refuse early.
    specs = [] if server.pool_file and not nodes else load_nodes(nodes or _DEFAULT_NODES)
    try:
        from gpubus.local.claim import claim_topics
        from gpubus.local.commands import read_ports
        from gpubus.local.stack import StackSettings, run_stack
    except ModuleNotFoundError as error:
        raise GpubusError(
            f"the local stack needs {error.name}; in the checkout, run pip install '.[local]'"
        ) from error
    settings = StackSettings(
        folder=folder,
        nodes=specs,
        server=server,
        over_kafka=bus == "kafka" or kafka is not None,
        kafka_address=kafka,
        topic_prefix=topic_prefix,
        external=None if external_ports is None else read_ports(external_ports),
        manifests=apply or (),
    )

    def announce(console: str, info: StackInfo) -> None:
        cards = sum(len(spec.gpus) for spec in specs)
        typer.echo(
            f"Ready: {len(specs)} node(s), {cards} GPU(s). Ctrl-C stops it. In another shell:\n\n"
            f"  export KUBECONFIG={shlex.quote(info.kubeconfig)}\n"
            f"  export GPUBUS_DIR={shlex.quote(str(folder.resolve()))}\n"
            f"  alias kubectl={shlex.quote(info.kubectl)}\n"
            "  gpubus top node\n\n"
            f"The console is at {console}\n"
        )

    async def run() -> None:
        if kafka is not None:
            await claim_topics(topics, folder)
        async with serving(Access(None, None, folder), UTC, port=0) as console:
            await run_stack(settings, partial(announce, console))

    typer.echo("Starting the local stack...", err=True)
    run_until_signal(run, log_level)


async def fault(
    node: Annotated[str, typer.Argument(help="A simulated node.")],
    kind: Annotated[
        Literal["xid", "use", "stop", "start"],
        typer.Argument(help="Log an Xid, use a card's memory, or stop or start the node's agent."),
    ],
    gpu: Annotated[int | None, flag("gpu", "The card's index.", min=0)] = None,
    code: Annotated[int | None, flag("code", "The Xid, such as 79.", min=1, max=999)] = None,
    mib: Annotated[int | None, flag("mib", "The process's memory; 0 frees it.", min=0)] = None,
    pod_uid: Annotated[str | None, flag("pod-uid", "The process's pod, if it has one.")] = None,
    folder: StackDir = DEFAULT_DIR,
) -> None:
    """Break something on a node of the local stack."""
    from gpubus.client.server import ServerClient

    body = {"node": node, "kind": kind, "gpu": gpu, "code": code, "mib": mib, "pod_uid": pod_uid}
    nodes = ServerClient(read_stack_file(folder).faults)
    typer.echo((await nodes.fetch("/fault", dict[str, str], body))["done"])


def simulate(
    kafka: KafkaFlags,
    *,
    nodes: Annotated[Path, typer.Argument(help="Checked nodes, as JSON.")],
    kubeconfig: Annotated[Path, flag("kubeconfig", "The local stack's.")],
    port: Annotated[int, flag("port", "Where to take faults.")],
    log_level: Level = "info",
    gpushare_unit: GpushareUnitFlag = "GiB",
    node_pools: Annotated[Path | None, flag("node-pools", "For an autoscaler's stand-in.")] = None,
) -> None:
    """Run the simulated nodes of a stack over Kafka. `gpubus up` starts this."""
    from gpubus.inputs.nodes import NodeSpec
    from gpubus.inputs.pools import load_pools
    from gpubus.sim.fleet import run_fleet

    specs = decode(nodes.read_bytes(), list[NodeSpec])
    pools = load_pools(node_pools) if node_pools else ()
    run_on_kafka(
        kafka, lambda bus: run_fleet(specs, kubeconfig, bus, port, gpushare_unit, pools), log_level
    )
