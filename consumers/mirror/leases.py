"""A Lease for each node, owned by its GpuNode and renewed only while its agent reports."""

from datetime import UTC, datetime

from consumers.compat.crds import API_VERSION
from consumers.compat.resources import Json, spare_name
from consumers.mirror.store import Store
from pipeline.kube.times import micro_timestamp

LABEL = "gpubus.io/node-lease"
SHORTEST_PERIOD_S = 60
_RENEWALS_PER_S = 2
_PERIODS_VALID = 3


class NodeLeases:
    """The namespace also holds Leases that elect leaders. Only those with our label are written."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._period_s = SHORTEST_PERIOD_S

    def nodes(self) -> set[str]:
        return {_holder(lease) for lease in self._store.objects.values() if _is_ours(lease)}

    def due(self, nodes: int) -> list[str]:
        """The nodes whose Leases want renewing, in a cluster of this size."""
        self._period_s = max(SHORTEST_PERIOD_S, nodes // _RENEWALS_PER_S)
        now, leases = datetime.now(UTC), self._store.objects.values()
        return [_holder(lease) for lease in leases if _is_ours(lease) and _is_old(lease, now)]

    async def keep(self, owner: Json, *, alive: bool) -> None:
        """`owner` is the stored GpuNode. A silent node's Lease is left to run out."""
        node, now = owner["metadata"]["name"], datetime.now(UTC)
        if not alive or (name := self._name(node)) is None:
            return
        uid = owner["metadata"]["uid"]
        owners = [{"apiVersion": API_VERSION, "kind": "GpuNode", "name": node, "uid": uid}]
        lease = self._store.objects.get(name)
        if lease and lease["metadata"].get("ownerReferences") == owners and not _is_old(lease, now):
            return
        await self._store.save(
            {
                "apiVersion": "coordination.k8s.io/v1",
                "kind": "Lease",
                "metadata": {"name": name, "labels": {LABEL: "true"}, "ownerReferences": owners},
                "spec": {
                    "holderIdentity": node,
                    "leaseDurationSeconds": _PERIODS_VALID * self._period_s,
                    "renewTime": micro_timestamp(),
                },
            }
        )

    async def remove(self, node: str) -> None:
        if name := self._name(node):
            await self._store.remove(name)

    def _name(self, node: str) -> str | None:
        """The Lease's name: the node's, unless that is taken or an election might need it."""
        stored = self._store.objects
        names = [*([] if "gpubus" in node else [node]), spare_name("gpunode", node)]
        ours = (name for name in names if name in stored and _is_ours(stored[name]))
        return next(ours, None) or next((name for name in names if name not in stored), None)


def _is_ours(lease: Json) -> bool:
    return LABEL in lease["metadata"].get("labels", {})


def _holder(lease: Json) -> str:
    return str(lease.get("spec", {}).get("holderIdentity") or lease["metadata"]["name"])


def _is_old(lease: Json, now: datetime) -> bool:
    spec = lease.get("spec", {})
    if not spec.get("renewTime"):
        return True
    age_s = (now - datetime.fromisoformat(spec["renewTime"])).total_seconds()
    return bool(abs(age_s) * _PERIODS_VALID >= spec.get("leaseDurationSeconds", 0))
