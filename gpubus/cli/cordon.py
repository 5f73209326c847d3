"""`gpubus cordon` and `uncordon`. They edit the Node, so Kubernetes decides who may."""

from collections.abc import Mapping
from typing import Annotated

import typer

from consumers.api.items import GpuItem
from gpubus.cli.options import flag
from gpubus.cli.viewing import AccessFlags
from gpubus.client.discovery import Access
from pipeline.cordon import CLEAR_PREFIX, CORDON_PREFIX, EMPTY_PREFIX
from pipeline.errors import GpubusError, UsageError
from pipeline.kube.client import ApiError
from pipeline.kube.nodes import annotate_node

NodeName = Annotated[str, typer.Argument(help="The card's node.")]
Gpu = Annotated[str, flag("gpu", "The card's index or UUID.")]


async def cordon(
    access: AccessFlags,
    node: NodeName,
    gpu: Gpu,
    reason: Annotated[str, flag("reason", "Shown by gpubus top.")] = "",
) -> None:
    """Place no more pods on one card. Those that are on it stay."""
    [card] = await cards_named(access, node, gpu)
    await edit_node(access, node, {CORDON_PREFIX + card.uuid: reason})
    typer.echo(f"cordoned GPU {card.index} of {node}; {len(card.pods)} pod(s) stay on it")


async def uncordon(
    access: AccessFlags,
    node: NodeName,
    gpu: Annotated[str | None, flag("gpu", "A card's index or UUID; by default all.")] = None,
) -> None:
    """Return cards to service, end their drain, and clear the fault of one that is named."""
    edit: dict[str, str | None] = {}
    cards = await cards_named(access, node, gpu)
    for card in cards:
        edit |= {CORDON_PREFIX + card.uuid: None, EMPTY_PREFIX + card.uuid: None}
        edit |= {} if gpu is None else {CLEAR_PREFIX + card.uuid: card.fault_id}
    await edit_node(access, node, edit)
    for card in cards:
        typer.echo(f"uncordoned GPU {card.index} of {node}")
        if card.fault_id and gpu is None:
            typer.echo(f"it stays out for its fault ({card.fault}); --gpu {card.index} clears that")
        elif card.fault_id:
            typer.echo(f"its agent will clear the fault ({card.fault}) once the card answers")
        elif card.fault:
            typer.echo(f"it stays out until its fault ends ({card.fault})")


async def cards_named(access: Access, node: str, gpu: str | None) -> list[GpuItem]:
    """The one that `--gpu` names, or without it all of the node's."""
    cards = (await (await access.server()).node(node)).gpus
    if gpu is None:
        return cards
    named = [card for card in cards if gpu.strip() in (str(card.index), card.uuid)]
    if len(named) != 1:
        known = ", ".join(f"{card.index} ({card.uuid})" for card in cards) or "none"
        raise UsageError(f"--gpu: {gpu!r} does not name one card of {node}; it has {known}")
    return named


async def edit_node(access: Access, node: str, annotations: Mapping[str, str | None]) -> None:
    async with access.cluster(to_write=True) as client:
        try:
            await annotate_node(client, node, annotations)
        except ApiError as error:
            raise GpubusError(f"{error}; use a --kubeconfig that may patch nodes") from error
