"""`gpubus plan`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from gpubus.cli.options import ClusterConfig, Server, StackDir, flag
from gpubus.cli.output import Output, print_data
from gpubus.stack_file import DEFAULT_DIR
from pipeline.errors import UsageError


def plan(
    file: Annotated[
        Path | None, flag("file", "Plan this manifest's pods, not those that wait.", "-f")
    ] = None,
    add_nodes: Annotated[Path | None, flag("add-nodes", "As if these nodes were added.")] = None,
    without: Annotated[
        list[str] | None, flag("without", "As if this node were drained. May be repeated.")
    ] = None,
    server: Server = None,
    folder: StackDir = DEFAULT_DIR,
    output: Output = "table",
    kubeconfig: ClusterConfig = None,
) -> None:
    """Show where pods would go and what is lacking, without changing anything."""
    from consumers.api.plan import MAX_PODS
    from consumers.explain.planner import Plan
    from gpubus.client.discovery import Access
    from gpubus.inputs.nodes import load_nodes
    from gpubus.inputs.workloads import load_workloads
    from gpubus.render.plan import print_plan
    from gpubus.replay.nodes import PlayedNode

    pods = None
    if file is not None:
        pods, skipped = load_workloads(file, MAX_PODS)
        for name in skipped:
            typer.echo(
                f"gpubus: left out {name!r}: plan knows Pod, Deployment, Job and their like",
                err=True,
            )
        if not pods:
            raise UsageError(f"{file} makes no pod; give Pods, Deployments, StatefulSets or Jobs")
    added = map(PlayedNode, load_nodes(add_nodes) if add_nodes else ())
    question = {
        "pods": pods,
        "add_nodes": [{"node": node.manifest(), "gpus": node.inventory()} for node in added],
        "without": without or [],
    }

    async def ask() -> Plan:
        client = await Access(server, kubeconfig, folder).server()
        return await client.fetch("/v1/plan", Plan, question, timeout_s=300)

    result = asyncio.run(ask())
    if output == "table":
        print_plan(result)
    else:
        print_data(result, output)
