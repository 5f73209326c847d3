"""`GET /v1/defrag` and `GET /v1/drain`. They only read: the commands act by editing Nodes."""

from collections.abc import Iterator
from typing import Literal, get_args

from aiohttp import web
from msgspec import Struct

from consumers.api.throttle import NotFoundError, require_ready
from consumers.controllers.emptying import EmptyingController
from consumers.placement.defrag.emptying import Emptied, Goal, charges_on
from consumers.placement.defrag.scatter import scatter
from consumers.scheduler.eviction.drain import Leaving, leaving, tenants_of
from consumers.scheduler.scheduler import Scheduler
from consumers.state.view import View
from pipeline.errors import UsageError


class MoveItem(Struct, kw_only=True):
    namespace: str
    name: str
    node: str
    gpus: list[int]
    to_node: str
    to_gpus: list[int]
    """Empty where the kubelet will choose."""


class Freed(Struct, kw_only=True):
    node: str
    gpus: list[int]
    uuids: list[str]


class DefragPlan(Struct, kw_only=True):
    items: list[MoveItem]
    frees: list[Freed]
    """One for each card or node that the moves would empty."""
    left: dict[str, int]
    """How many partly used cards or nodes would stay so, by the reason."""
    scattered_gpus: int
    scattered_nodes: int


class DrainItem(Struct, kw_only=True):
    namespace: str
    name: str
    state: Literal["evictable", "stopping", "blocked"]
    reason: str
    node: str = ""


class Drain(Struct, kw_only=True):
    items: list[DrainItem]
    nodes: list[str] = []
    """Those that were asked about. A server that gives none knows of no planned drain either."""


class EmptyingReads:
    def __init__(self, view: View, scheduler: Scheduler, controller: EmptyingController) -> None:
        self._view = view
        self._index = scheduler.evaluation.index
        self._controller = controller

    async def defrag(self, request: web.Request) -> DefragPlan:
        require_ready(self._view)
        text = request.query.get("goal", "cards")
        if (goal := next((each for each in get_args(Goal) if each == text), None)) is None:
            raise UsageError(f"goal is {text[:40]!r}; write cards or nodes")
        found, left = await self._controller.plan(goal, force=_forced(request))
        self._index.catch_up()
        scattered = scatter(self._index)
        return DefragPlan(
            items=[move for emptied in found for move in _moves(emptied)],
            frees=[
                Freed(
                    node=source.node,
                    gpus=[each.card.index for each in source.cards],
                    uuids=[each.card.uuid for each in source.cards],
                )
                for source, _ in found
            ],
            left=left,
            scattered_gpus=scattered.gpus,
            scattered_nodes=scattered.nodes,
        )

    async def drain(self, request: web.Request) -> Drain:
        require_ready(self._view)
        view, nodes = self._view, list(dict.fromkeys(request.query.getall("node", [""])))
        known = {node: {card.uuid for card in view.cards(node)} for node in nodes}
        every = set[str]().union(*known.values())
        uuids = set(request.query.getall("gpu", every))
        if wrong := [node for node in nodes if not (uuids & known[node] and uuids <= every)]:
            raise NotFoundError(
                f"no agent reports such a GPU on {wrong[0][:253]!r}; see gpubus top node"
            )
        tenants = [charge for node in nodes for charge in tenants_of(view, node, uuids)]
        found = leaving(view, tenants, force=_forced(request))
        return Drain(items=[item for each in found for item in self._items(each)], nodes=nodes)

    def _items(self, each: Leaving) -> Iterator[DrainItem]:
        refusals = (self._controller.refusals.get(uid) for uid in each.victims)
        obstacle = each.obstacle or next(filter(None, refusals), "")
        fellows = len(each.victims) - len(each.charges)
        remark = f"{fellows} more pod(s) of its gang go with it" if fellows > 0 else ""
        for charge in each.charges:
            namespace, name = charge.pod.split("/", 1)
            yield DrainItem(
                namespace=namespace,
                name=name,
                state="blocked" if obstacle else "evictable" if each.victims else "stopping",
                reason=obstacle or remark,
                node=charge.node,
            )


def _forced(request: web.Request) -> bool:
    if (text := request.query.get("force", "false")) not in ("true", "false"):
        raise UsageError(f"force is {text[:40]!r}; write true or false")
    return text == "true"


def _moves(emptied: Emptied) -> Iterator[MoveItem]:
    source = emptied.source
    charges = {charge.uid: charge for charge in source.charges}
    for pod, node, assignment in emptied.places:
        shares = (share for each in assignment.containers.values() for share in each)
        yield MoveItem(
            namespace=pod.namespace,
            name=pod.name,
            node=source.node,
            gpus=[c.card.index for c in source.cards if charges_on([c], [charges[pod.uid]])],
            to_node=node,
            to_gpus=sorted({share.index for share in shares}),
        )
