"""The CPU and memory that pods take on each node, pods without GPUs included."""

from msgspec import Struct

from pipeline.host import Host

_NOTHING = Host()


class HostCharge(Struct, frozen=True, gc=False):
    key: str
    node: str
    """Empty while the pod is neither bound nor expected anywhere."""
    need: Host
    bound: bool = False
    known_since: float = 0.0
    terminating: bool = False
    grace_s: int = 0


class HostUsage:
    def __init__(self) -> None:
        self.tenants: dict[str, HostCharge] = {}
        self._used: dict[str, Host] = {}

    def used(self, node: str) -> Host:
        return self._used.get(node, _NOTHING)

    def put(self, uid: str, tenant: HostCharge | None) -> set[str]:
        """Move, add or remove a pod. Returns the nodes whose use changed."""
        old = self.tenants.pop(uid, None)
        if tenant is not None:
            self.tenants[uid] = tenant
        if old and tenant and (old.node, old.need) == (tenant.node, tenant.need):
            return set()
        changed = set()
        if old and old.node:
            self._add(old.node, _NOTHING - old.need)
            changed.add(old.node)
        if tenant and tenant.node:
            self._add(tenant.node, tenant.need)
            changed.add(tenant.node)
        return changed

    def _add(self, node: str, amount: Host) -> None:
        total = self._used.pop(node, _NOTHING) + amount
        if total != _NOTHING:
            self._used[node] = total
