"""`gpubus cordon` and `uncordon`. They edit the Node, so Kubernetes decides who may."""

from collections.abc import Collection, Mapping
from typing import Annotated

import typer

from consumers.api.items import GpuItem, NodeItem
from gpubus.cli.options import flag
from gpubus.cli.viewing import AccessFlags
from gpubus.client.discovery import Access
from gpubus.render.format import utc_time
from pipeline.cordon import CLEAR_PREFIX, CORDON_PREFIX, DRAIN_AT_PREFIX, EMPTY_PREFIX
from pipeline.errors import GpubusError, UsageError
from pipeline.kube.client import ApiError
from pipeline.kube.nodes import annotate_node

NodeName = Annotated[str, typer.Argument(help="The card's node.")]
Gpu = Annotated[str, flag("gpu", "The card's index or UUID.")]
NodeNames = Annotated[list[str], typer.Argument(help="The cards' nodes.", metavar="NODE")]
Gpus = Annotated[str | None, flag("gpu", "A card's index or UUID; by default all.")]
Cards = dict[str, list[GpuItem]]
"""By node."""
_CLOSING = (CORDON_PREFIX, EMPTY_PREFIX, DRAIN_AT_PREFIX)


async def cordon(
    access: AccessFlags,
    node: NodeName,
    gpu: Gpu,
    reason: Annotated[str, flag("reason", "Shown by gpubus top.")] = "",
) -> None:
    """Place no more pods on one card. Those that are on it stay."""
    [card] = (await cards_named(access, [node], gpu))[node]
    await edit_nodes(access, {node: {CORDON_PREFIX + card.uuid: reason}})
    typer.echo(f"cordoned GPU {card.index} of {node}; {len(card.pods)} pod(s) stay on it")


async def uncordon(access: AccessFlags, nodes: NodeNames, gpu: Gpus = None) -> None:
    """Return cards to service, cancel their drain, and clear the fault of one that is named."""
    cards = await cards_named(access, nodes, gpu)
    edits: dict[str, dict[str, str | None]] = {}
    for node, own in cards.items():
        edits[node] = dict.fromkeys(prefix + card.uuid for card in own for prefix in _CLOSING)
        edits[node] |= {} if gpu is None else {CLEAR_PREFIX + own[0].uuid: own[0].fault_id}
    await edit_nodes(access, edits)
    for node, card in ((node, card) for node, own in cards.items() for card in own):
        typer.echo(f"uncordoned GPU {card.index} of {node}")
        if card.planned_drain:
            typer.echo(f"its drain at {utc_time(card.planned_drain.at)} is cancelled")
        if card.fault_id and gpu is None:
            typer.echo(f"it stays out for its fault ({card.fault}); --gpu {card.index} clears that")
        elif card.fault_id:
            typer.echo(f"its agent will clear the fault ({card.fault}) once the card answers")
        elif card.fault:
            typer.echo(f"it stays out until its fault ends ({card.fault})")


async def cards_named(access: Access, nodes: Collection[str], gpu: str | None) -> Cards:
    """Of each node, the one that `--gpu` names, or without it all."""
    found = await (await access.server()).nodes_named(nodes)
    return {node.name: node.gpus if gpu is None else [_card_named(node, gpu)] for node in found}


def _card_named(node: NodeItem, gpu: str) -> GpuItem:
    named = [card for card in node.gpus if gpu.strip() in (str(card.index), card.uuid)]
    if len(named) != 1:
        known = ", ".join(f"{card.index} ({card.uuid})" for card in node.gpus) or "none"
        raise UsageError(f"--gpu: {gpu!r} does not name one card of {node.name}; it has {known}")
    return named[0]


async def edit_nodes(access: Access, edits: Mapping[str, Mapping[str, str | None]]) -> None:
    """Several nodes' edits are first tried as a dry run, so that a refusal leaves none edited."""
    done: list[str] = []
    async with access.cluster(to_write=True) as client:
        try:
            for node, annotations in edits.items() if len(edits) > 1 else ():
                await annotate_node(client, node, annotations, dry_run=True)
            for node, annotations in edits.items():
                await annotate_node(client, node, annotations)
                done.append(node)
        except ApiError as error:
            cure = "use a --kubeconfig that may patch nodes"
            if done:
                cure = f"only {', '.join(done)} got the change, so run the command again"
            raise GpubusError(f"{error}; {cure}") from error
