"""The scheduling settings, which `serve` and `up` both take."""

from pathlib import Path
from typing import Annotated

from gpubus.cli.options import flag
from gpubus.scheduling_flags import SchedulingFlags
from pipeline.assignment import LONGEST_BIND_S

_PANEL = {"rich_help_panel": "Scheduling"}
_USUAL = SchedulingFlags()


def scheduling_flags(
    *,
    reserve_after_seconds: Annotated[
        float,
        flag(
            "reserve-after-seconds",
            "Hold room for the first waiting pod after so long.",
            min=0,
            **_PANEL,
        ),
    ] = _USUAL.reserve_after_seconds,
    moves_per_hour: Annotated[
        int,
        flag("moves-per-hour", "Move so many movable pods at most; 0 is none.", min=0, **_PANEL),
    ] = _USUAL.moves_per_hour,
    steer_plain_pods: Annotated[
        bool, flag("steer-plain-pods", "Taint GPU nodes that are short of CPU, softly.", **_PANEL)
    ] = _USUAL.steer_plain_pods,
    enqueue_volcano_groups: Annotated[
        bool, flag("enqueue-volcano-groups", "Move Volcano's PodGroups to Inqueue.", **_PANEL)
    ] = _USUAL.enqueue_volcano_groups,
    node_pools: Annotated[
        Path | None,
        flag(
            "node-pools",
            "Ask an autoscaler for nodes of these pools. Experimental.",
            resolve_path=True,
            **_PANEL,
        ),
    ] = None,
    lend_unguaranteed: Annotated[
        bool,
        flag("lend-unguaranteed", "Let teams borrow cards that no quota guarantees.", **_PANEL),
    ] = _USUAL.lend_unguaranteed,
    quota_card_gb: Annotated[
        int | None,
        flag(
            "quota-card-gb",
            "Charge quotas this for a whole card, as nos does.",
            min=1,
            max=4096,
            **_PANEL,
        ),
    ] = _USUAL.quota_card_gb,
    shortlist_over: Annotated[
        int,
        flag(
            "shortlist-over", "If more nodes fit, pass only the best; 0 is never.", min=0, **_PANEL
        ),
    ] = _USUAL.shortlist_over,
    shortlist_size: Annotated[
        int, flag("shortlist-size", "How many are then passed.", min=1, max=32, **_PANEL)
    ] = _USUAL.shortlist_size,
    evict_over_share_seconds: Annotated[
        float | None,
        flag(
            "evict-over-share-seconds",
            "Evict a pod that is over its share for so long.",
            min=1,
            **_PANEL,
        ),
    ] = _USUAL.evict_over_share_seconds,
    lease_seconds: Annotated[
        float,
        flag("lease-seconds", "Silence after which a node is refused.", min=1, max=3600, **_PANEL),
    ] = _USUAL.lease_seconds,
    bus_outage_seconds: Annotated[
        float, flag("bus-outage-seconds", "How long to go on without the bus.", min=1, **_PANEL)
    ] = _USUAL.bus_outage_seconds,
    bind_deadline_seconds: Annotated[
        float,
        flag(
            "bind-deadline-seconds",
            "The API server's time for a bind.",
            min=1,
            max=LONGEST_BIND_S,
            **_PANEL,
        ),
    ] = _USUAL.bind_deadline_seconds,
) -> SchedulingFlags:
    return SchedulingFlags(**locals())
