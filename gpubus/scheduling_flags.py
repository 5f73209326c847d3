"""The scheduling settings under the names of their flags, on their way to a server."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from consumers.state.view import ViewSettings


@dataclass(frozen=True, kw_only=True)
class SchedulingFlags:
    reserve_after_seconds: float = 12 * 3600.0
    moves_per_hour: int = 60
    steer_plain_pods: bool = False
    enqueue_volcano_groups: bool = False
    node_pools: Path | None = None
    lend_unguaranteed: bool = False
    quota_card_gb: int | None = None
    shortlist_over: int = 100
    shortlist_size: int = 1
    evict_over_share_seconds: float | None = None
    lease_seconds: float = 8.0
    bus_outage_seconds: float = 300.0
    bind_deadline_seconds: float = 10.0

    def arguments(self) -> list[str]:
        """For `gpubus serve`."""
        usual, words = asdict(SchedulingFlags()), []
        for name, value in asdict(self).items():
            if value != usual[name]:
                words.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
        return words

    def settings(self, view: "ViewSettings") -> dict[str, Any]:
        """Fields of `ServerSettings`."""
        from gpubus.inputs.pools import load_pools, pools_of

        return {
            "node_pools": pools_of(load_pools(self.node_pools)) if self.node_pools else (),
            "reserve_after_s": self.reserve_after_seconds,
            "moves_per_hour": self.moves_per_hour,
            "steer_plain_pods": self.steer_plain_pods,
            "enqueue_volcano_groups": self.enqueue_volcano_groups,
            "shortlist_over": self.shortlist_over,
            "shortlist_size": self.shortlist_size,
            "evict_over_share_s": self.evict_over_share_seconds,
            "bind_deadline_s": self.bind_deadline_seconds,
            "view": replace(
                view,
                lease_s=self.lease_seconds,
                bus_outage_s=self.bus_outage_seconds,
                lend_unguaranteed=self.lend_unguaranteed,
                quota_card_gb=self.quota_card_gb,
            ),
        }
