"""`gpubus cordon` and `uncordon`. They edit the Node, so Kubernetes decides who may."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from gpubus.cli.options import ClusterConfig, Server, StackDir, flag
from gpubus.stack_file import DEFAULT_DIR
from pipeline.cordon import CLEAR_PREFIX, CORDON_PREFIX
from pipeline.errors import GpubusError, UsageError

if TYPE_CHECKING:
    from consumers.api.models import GpuItem

NodeName = Annotated[str, typer.Argument(help="The card's node.")]
Gpu = Annotated[str, flag("gpu", "The card's index or UUID.")]


def cordon(
    node: NodeName,
    gpu: Gpu,
    reason: Annotated[str, flag("reason", "Shown by gpubus top.")] = "",
    server: Server = None,
    kubeconfig: ClusterConfig = None,
    folder: StackDir = DEFAULT_DIR,
) -> None:
    """Place no more pods on one card. Those that are on it stay."""

    def edit(card: "GpuItem") -> dict[str, str | None]:
        return {CORDON_PREFIX + card.uuid: reason}

    card = asyncio.run(_annotate(node, gpu, edit, server, kubeconfig, folder))
    typer.echo(f"cordoned GPU {card.index} of {node}; {len(card.pods)} pod(s) stay on it")


def uncordon(
    node: NodeName,
    gpu: Gpu,
    server: Server = None,
    kubeconfig: ClusterConfig = None,
    folder: StackDir = DEFAULT_DIR,
) -> None:
    """Return one card to service, and clear its present fault."""

    def edit(card: "GpuItem") -> dict[str, str | None]:
        return {CORDON_PREFIX + card.uuid: None, CLEAR_PREFIX + card.uuid: card.fault_id}

    card = asyncio.run(_annotate(node, gpu, edit, server, kubeconfig, folder))
    typer.echo(f"uncordoned GPU {card.index} of {node}")
    if card.fault_id:
        typer.echo(f"its agent will clear the fault ({card.fault}) once the card answers")
    elif card.fault:
        typer.echo(f"it stays out until its fault ends ({card.fault})")


async def _annotate(
    node: str,
    gpu: str,
    edit: Callable[["GpuItem"], dict[str, str | None]],
    server: str | None,
    kubeconfig: Path | None,
    folder: Path,
) -> "GpuItem":
    from gpubus.client.discovery import Access
    from pipeline.kube.client import ApiError

    access = Access(server, kubeconfig, folder)
    cards = (await (await access.server()).node(node)).gpus
    named = [card for card in cards if gpu.strip() in (str(card.index), card.uuid)]
    if len(named) != 1:
        known = ", ".join(f"{card.index} ({card.uuid})" for card in cards) or "none"
        raise UsageError(f"--gpu: {gpu!r} does not name one card of {node}; it has {known}")
    patch = {"metadata": {"annotations": edit(named[0])}}
    async with access.cluster(to_write=True) as client:
        try:
            await client.call("PATCH", f"/api/v1/nodes/{quote(node, safe='')}", patch)
        except ApiError as error:
            raise GpubusError(f"{error}; use a --kubeconfig that may patch nodes") from error
    return named[0]
