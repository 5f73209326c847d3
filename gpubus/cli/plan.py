"""`gpubus plan`."""

import asyncio
from pathlib import Path
from typing import Annotated

from msgspec.structs import asdict

from consumers.explain.plans import MAX_PODS, LeftOut, Plan
from gpubus.cli.dry_run import dry_runs
from gpubus.cli.options import flag
from gpubus.cli.output import Output, Report
from gpubus.cli.viewing import AccessFlags
from gpubus.inputs.nodes import load_nodes
from gpubus.inputs.workloads import Manifests, load_manifests
from gpubus.render.plan import draw_plan
from gpubus.replay.nodes import PlayedNode
from pipeline.errors import UsageError

_UNKNOWN_KIND = "plan does not know what this kind would do"


def plan(
    access: AccessFlags,
    file: Annotated[
        list[Path] | None,
        flag("file", "Plan the pods of this file, folder or - instead. May be repeated.", "-f"),
    ] = None,
    add_nodes: Annotated[Path | None, flag("add-nodes", "As if these nodes were added.")] = None,
    without: Annotated[
        list[str] | None, flag("without", "As if this node were drained. May be repeated.")
    ] = None,
    output: Output = "table",
    namespace: Annotated[
        str | None, flag("namespace", "For the file's objects that name none.", "-n")
    ] = None,
    recursive: Annotated[
        bool, flag("recursive", "Also read the folders in a folder.", "-R")
    ] = False,
) -> Report:
    """Show where pods would go and what is lacking, without changing anything."""
    given = Manifests()
    if file:
        given = load_manifests(file, MAX_PODS, namespace or access.namespace, recursive=recursive)
        if not given.pods:
            others = f" that plan knows of, only {', '.join(given.left_out[:5])}"
            raise UsageError(
                f"-f gives no pod{others if given.left_out else ''}; "
                "give Pods, Deployments, StatefulSets or Jobs"
            )
    added = map(PlayedNode, load_nodes(add_nodes) if add_nodes else ())
    question = {
        "pods": given.pods or None,
        "pod_groups": given.pod_groups,
        "namespace_labels": given.namespace_labels,
        "add_nodes": [{"node": node.manifest(), "gpus": node.inventory()} for node in added],
        "without": without or [],
    }

    async def ask() -> Plan:
        client = await access.server()
        tried = zip(await dry_runs(access, given) if file else (), given.makers, strict=True)
        runs = [asdict(run) | {"pods": count} for run, (_, count) in tried]
        return await client.fetch("/v1/plan", Plan, question | {"dry_runs": runs}, timeout_s=300)

    result = asyncio.run(ask())
    told = dict(given.warnings())
    for pod in result.pods:
        pod.warnings += told.get(pod.pod, ())
    result.left_out += [LeftOut(name, _UNKNOWN_KIND) for name in given.left_out]
    return Report({"items": result.pods} | asdict(result), lambda page: draw_plan(page, result))
