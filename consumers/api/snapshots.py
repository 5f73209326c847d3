"""Copies of the whole view, made in slices."""

from collections.abc import Collection, Iterable

from consumers.state.pods import GpuPod
from consumers.state.snapshot import ClusterSnapshot
from consumers.state.view import View
from pipeline.slices import sliced


async def snapshot_of(
    view: View, names: Iterable[str], less: Collection[str]
) -> tuple[ClusterSnapshot, dict[str, GpuPod]]:
    """These nodes without the charges of the pods in `less`, and the pods that they charge."""
    snapshot, pods = ClusterSnapshot(view=view), {}
    for uid in less:
        snapshot.residents.put(uid, None)
    async for name in sliced(names):
        if facts := view.facts(name):
            gone = [charge for charge in facts.charges if charge.uid in less]
            snapshot.set_node(facts.without(gone) if gone else facts)
            pods.update({charge.uid: view.pods[charge.uid] for charge in facts.charges})
    return snapshot, pods
