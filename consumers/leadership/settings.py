"""The settings of the election. The command imports this file at its start, so it stays light."""

from dataclasses import dataclass

DEFAULT_NAMESPACE = "kube-system"


@dataclass(frozen=True, kw_only=True)
class ElectionSettings:
    namespace: str = DEFAULT_NAMESPACE
    """With the default, the server goes wherever the others have their Lease."""
    advertise_host: str | None = None
    lease_s: int | None = None
    """By default 15, or as long as the bind deadline needs."""
