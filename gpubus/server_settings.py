"""The settings of a server, each with its flag.

Every command imports this file at its start, so heavy modules are imported only where used.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec import structs
from typer.models import OptionInfo

from consumers.leadership.settings import ElectionSettings
from gpubus.cli.options import Flags, GpushareUnitFlag, Kubeconfig, flag
from gpubus.cli.routing import routing_settings
from pipeline.assignment import LONGEST_BIND_S
from pipeline.errors import UsageError
from pipeline.request import DEFAULT_POLICY, PolicyName
from pipeline.routing import RoutingSettings
from pipeline.routing.people import SharedAccounts

if TYPE_CHECKING:
    from consumers.explain.scale_up import Pool
    from consumers.placement.policies import PolicyChoice
    from consumers.security.sources import FileSource, SecretSource
    from consumers.state.joined import ViewSettings

_RENEWAL_MARGIN_S = 3
EVERY_ADDRESS = ("", "0.0.0.0", "::")
_flag = partial(flag, rich_help_panel="Scheduling")


@dataclass(frozen=True)
class WebhookSettings:
    """TLS with no authority. Readers can log in there, but a scheduler has to be on loopback."""

    port: int
    cert_file: Path
    key_file: Path


@dataclass(frozen=True)
class SecuritySettings:
    """All but the probes and loopback's metrics moves to this port, where callers are checked."""

    port: int
    certificates: "FileSource | SecretSource"
    scheduler_name: str


def _policy_named(
    policy: Annotated[
        PolicyName, flag("policy", "How nodes and cards are chosen.")
    ] = DEFAULT_POLICY,
) -> PolicyName:
    """The flag takes only a name, while a program may also give a policy of its own."""
    return policy


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    kubeconfig: Kubeconfig = None
    host: Annotated[str, flag("host", "Address to listen on; empty for all.")] = "127.0.0.1"
    port: Annotated[int, flag("port", "Port to listen on.", min=1, max=65535)] = 8080
    policy: Annotated["PolicyChoice", Flags(_policy_named)] = DEFAULT_POLICY
    gpushare_unit: GpushareUnitFlag = "GiB"
    gpushare_compat: Annotated[
        bool, flag("gpushare-compat", "Also write gpushare's pod annotations and node capacity.")
    ] = False
    mirror_namespace: Annotated[
        str | None, flag("mirror-namespace", "Keep GpuNodes, GpuPods and node Leases here.")
    ] = None
    allow_scale_down: Annotated[
        bool, flag("allow-scale-down", "Let autoscalers remove share nodes that hold bookings.")
    ] = False
    account_labels: Annotated[
        list[str] | None,
        flag("account-label", "A pod label to keep in the accounts. Repeatable.", metavar="KEY"),
    ] = None
    routing: Annotated[RoutingSettings, Flags(routing_settings)] = field(
        default_factory=RoutingSettings
    )

    reserve_after_s: Annotated[
        float,
        _flag("reserve-after-seconds", "Hold room for the first waiting pod after so long.", min=0),
    ] = 12 * 3600.0
    moves_per_hour: Annotated[
        int, _flag("moves-per-hour", "Move so many movable pods at most; 0 is none.", min=0)
    ] = 60
    evacuations_per_hour: Annotated[
        int,
        _flag("evacuations-per-hour", "Empty the failed cards of so many nodes; 0 is none.", min=0),
    ] = 5
    steer_plain_pods: Annotated[
        bool, _flag("steer-plain-pods", "Taint GPU nodes that are short of CPU, softly.")
    ] = False
    enqueue_volcano_groups: Annotated[
        bool, _flag("enqueue-volcano-groups", "Move Volcano's PodGroups to Inqueue.")
    ] = False
    pool_file: Annotated[
        Path | None,
        _flag(
            "node-pools",
            "Ask an autoscaler for nodes of these pools. Experimental.",
            resolve_path=True,
        ),
    ] = None
    user_label: Annotated[
        str | None,
        _flag("user-label", "The pod label in which a shared account names people.", metavar="KEY"),
    ] = None
    user_label_accounts: Annotated[
        list[str] | None,
        _flag("user-label-account", "Only it may use that label. Repeatable.", metavar="USERNAME"),
    ] = None
    lend_unguaranteed: Annotated[
        bool, _flag("lend-unguaranteed", "Let teams borrow cards that no quota guarantees.")
    ] = False
    quota_card_gb: Annotated[
        int | None,
        _flag(
            "quota-card-gb", "Charge quotas this for a whole card, as nos does.", min=1, max=4096
        ),
    ] = None
    shortlist_over: Annotated[
        int, _flag("shortlist-over", "If more nodes fit, pass only the best; 0 is never.", min=0)
    ] = 100
    shortlist_size: Annotated[
        int, _flag("shortlist-size", "How many are then passed.", min=1, max=32)
    ] = 1
    gate_over: Annotated[
        int,
        _flag("gate-over", "Gate new pods once so many wait; 0 is never.", min=0, max=10**5),
    ] = 8
    evict_overusers: Annotated[
        bool,
        _flag(
            "evict-overusers",
            "Evict a pod that has taken memory promised to a neighbour.",
            " /--no-evict-overusers",
        ),
    ] = True
    evict_over_share_s: Annotated[
        float | None,
        _flag("evict-over-share-seconds", "Evict a pod that is over its share for so long.", min=1),
    ] = None
    node_lease_s: Annotated[
        float, _flag("lease-seconds", "Silence after which a node is refused.", min=1, max=3600)
    ] = 8.0
    bus_outage_s: Annotated[
        float, _flag("bus-outage-seconds", "How long to go on without the bus.", min=1)
    ] = 300.0
    bind_deadline_s: Annotated[
        float,
        _flag(
            "bind-deadline-seconds", "The API server's time for a bind.", min=1, max=LONGEST_BIND_S
        ),
    ] = 10.0

    # `gpubus serve` works these out from several flags.
    webhook: WebhookSettings | None = None
    security: SecuritySettings | None = None
    election: ElectionSettings | None = field(default_factory=ElectionSettings)
    """None is safe only where no second server can exist."""
    placeholder_namespace: str = "default"

    def __post_init__(self) -> None:
        from consumers.accounting.report import check_label_keys
        from consumers.security.local import is_loopback

        check_label_keys(self.account_labels or (), "--account-label")
        check_label_keys([self.user_label] if self.user_label else (), "--user-label")
        if self.user_label_accounts and not self.user_label:
            raise UsageError(
                "--user-label-account: no label is named for it; also give --user-label, such as "
                "hub.jupyter.org/username"
            )
        if self.lease_s < self.bind_deadline_s + _RENEWAL_MARGIN_S:
            raise UsageError(
                "the leader stops binding one bind deadline before its Lease ends; make "
                f"--leader-lease-seconds {_RENEWAL_MARGIN_S} more than --bind-deadline-seconds"
            )
        advertised = self.election and self.election.advertise_host
        if advertised in EVERY_ADDRESS:
            raise UsageError("--advertise-host: no standby could call this; leave it out")
        if advertised and not is_loopback(advertised) and not self.security:
            raise UsageError(
                "--advertise-host: a standby on another machine needs a certificate to call this "
                "one; give --tls-secret and --namespace, or --tls-ca-file"
            )

    @property
    def view(self) -> "ViewSettings":
        from consumers.state.joined import ViewSettings

        return ViewSettings(
            lease_s=self.node_lease_s,
            bus_outage_s=self.bus_outage_s,
            gpushare_unit=self.gpushare_unit,
            lend_unguaranteed=self.lend_unguaranteed,
            quota_card_gb=self.quota_card_gb,
            evict_overusers=self.evict_overusers,
        )

    @cached_property
    def node_pools(self) -> Sequence["Pool"]:
        from gpubus.inputs.pools import load_pools, pools_of

        return pools_of(load_pools(self.pool_file)) if self.pool_file else ()

    @property
    def webhook_routing(self) -> RoutingSettings:
        return structs.replace(self.routing, gpushare_unit=self.gpushare_unit)

    @property
    def shared_accounts(self) -> SharedAccounts:
        return SharedAccounts(self.user_label or "", tuple(self.user_label_accounts or ()))

    def arguments(self) -> list[str]:
        """As flags of `gpubus serve`: the routing, and each setting that has a flag of its own."""
        words = self.routing.flags()
        for each in fields(self):
            option = getattr(each.type, "__metadata__", [None])[0]
            value = getattr(self, each.name)
            if isinstance(option, OptionInfo) and value != each.default:
                name = str(option.default)  # In `Annotated`, Typer keeps a flag's name there.
                values = value if isinstance(value, list) else [value]
                words += [name if one is True else f"{name}={one}" for one in values]
        return words

    @property
    def lease_s(self) -> int:
        given = self.election.lease_s if self.election else None
        return given or max(15, math.ceil(self.bind_deadline_s) + _RENEWAL_MARGIN_S)

    @property
    def loopback(self) -> str:
        """Where a server with no authority takes the scheduling verbs."""
        from consumers.security.local import is_loopback

        return self.host if is_loopback(self.host) else "::1" if self.host == "::" else "127.0.0.1"

    def peer_url(self, host: str) -> str:
        """Where a server with these settings takes the scheduling verbs."""
        host = f"[{host}]" if ":" in host else host
        if self.security:
            return f"https://{host}:{self.security.port}"
        return f"http://{host}:{self.port}"
