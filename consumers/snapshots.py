"""Copies of the whole view, made in slices."""

from collections.abc import Collection, Iterable

from consumers.state.snapshot import ClusterSnapshot
from consumers.state.view import View
from pipeline.slices import sliced


async def snapshot_of(view: View, names: Iterable[str], less: Collection[str]) -> ClusterSnapshot:
    """These nodes, and all of the cluster's pods but those in `less`."""
    snapshot = ClusterSnapshot(view=view)
    async for uid in sliced(less):
        snapshot.residents.put(uid, None)
    async for name in sliced(names):
        if facts := view.facts(name):
            gone = [charge for charge in facts.charges if charge.uid in less]
            snapshot.set_node(facts.without(gone) if gone else facts)
    return snapshot
