"""Runs a set of simulated nodes against a real API server."""

import asyncio
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import msgspec

from gpubus.inputs.nodes import NodeSpec
from gpubus.sim.autoscaler import Autoscaler
from gpubus.sim.dra import publish_cards
from gpubus.sim.faults import fault_app
from gpubus.sim.kubelets import Kubelets
from gpubus.sim.node import SimulatedNode
from pipeline.bus.base import Bus
from pipeline.errors import UsageError
from pipeline.http import listening
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Node, Pod
from pipeline.kube.times import timestamp
from pipeline.kube.watch import Watcher
from pipeline.manifests import GpushareUnit
from pipeline.slices import batches
from pipeline.tasks import supervise

_BOOT_S = 2
_NODES_AT_ONCE = 16
_NODES_STARTED_PER_S = 500


async def _register(client: KubeClient, node: SimulatedNode) -> None:
    node.api = client
    try:
        await client.call("POST", "/api/v1/nodes", node.manifest(timestamp()))
    except ApiError as error:
        if error.status == HTTPStatus.UNPROCESSABLE_ENTITY:
            raise UsageError(f"node {node.spec.name}: {error}; correct the node file") from error
        if error.status != HTTPStatus.CONFLICT:
            raise
    if node.spec.dra:
        await publish_cards(client, node.spec.name, [card.facts for card in node.nvml.cards])


async def run_fleet(
    specs: Sequence[NodeSpec],
    kubeconfig: Path,
    bus: Bus,
    fault_port: int,
    gpushare_unit: GpushareUnit = "GiB",
    pools: Sequence[NodeSpec] = (),
) -> None:
    """Register the nodes and run them until cancelled. An autoscaler's stand-in grows `pools`."""
    nodes = {spec.name: SimulatedNode(spec, bus, gpushare_unit) for spec in specs}
    async with (
        KubeClient.connect(kubeconfig) as client,
        listening(fault_app(nodes), "127.0.0.1", fault_port),
    ):
        for batch in batches(nodes.values(), _NODES_AT_ONCE):
            await asyncio.gather(*(_register(client, node) for node in batch))
        kubelets = Kubelets(client, nodes)
        pods = Watcher(client, "/api/v1/pods", Pod, kubelets, "spec.nodeName!=")
        removals = Watcher(client, "/api/v1/nodes", Node, _Removals(nodes))

        def template(spec: NodeSpec) -> Node:
            return msgspec.convert(SimulatedNode(spec, bus).manifest(timestamp()), Node)

        async def start(spec: NodeSpec) -> None:
            node = nodes[spec.name] = SimulatedNode(spec, bus, gpushare_unit)
            await _register(client, node)
            node.start_agent(delay_s=_BOOT_S)

        scaling = {"autoscaler": Autoscaler(client, pools, template, start).run} if pools else {}
        try:
            # Real agents do not beat in step either.
            for position, node in enumerate(nodes.values()):
                node.start_agent(delay_s=position / _NODES_STARTED_PER_S)
            await supervise({"pods": pods.run, "nodes": removals.run, **scaling})
        finally:
            kubelets.close()
            for node in nodes.values():
                node.stop_agent()


class _Removals:
    """Stops the agent of a Node that was deleted, as the end of its DaemonSet pod would."""

    def __init__(self, nodes: dict[str, SimulatedNode]) -> None:
        self._nodes = nodes
        self._names: dict[str, str] = {}

    def seen(self, node: Node) -> None:
        self._names[node.metadata.uid] = node.metadata.name

    def gone(self, node: Node) -> None:
        self._remove(node.metadata.uid)

    def listed(self, uids: set[str], started_at: float) -> None:
        for uid in self._names.keys() - uids:
            self._remove(uid)

    def _remove(self, uid: str) -> None:
        if node := self._nodes.pop(self._names.pop(uid, ""), None):
            node.stop_agent()
