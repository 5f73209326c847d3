"""The settings of `gpubus serve`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from consumers.accounting.report import check_label_keys
from consumers.explain.scale_up import Pool
from consumers.leadership.lease import ElectionSettings
from consumers.placement.defrag.mover import MOVES_AN_HOUR
from consumers.placement.order import RESERVE_AFTER_S
from consumers.security.local import is_loopback
from consumers.security.sources import FileSource, SecretSource
from consumers.state.view import ViewSettings
from pipeline.errors import UsageError
from pipeline.request import DEFAULT_POLICY, PolicyName
from pipeline.routing import RoutingSettings

_RENEWAL_MARGIN_S = 3
EVERY_ADDRESS = ("", "0.0.0.0", "::")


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
    certificates: FileSource | SecretSource
    scheduler_name: str


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    kubeconfig: Path | None = None
    host: str = "127.0.0.1"
    port: int = 8080
    bind_deadline_s: float = 10.0
    evict_over_share_s: float | None = None
    webhook: WebhookSettings | None = None
    security: SecuritySettings | None = None
    election: ElectionSettings | None = field(default_factory=ElectionSettings)
    """None is safe only where no second server can exist."""
    policy: PolicyName = DEFAULT_POLICY
    shortlist_over: int = 100
    shortlist_size: int = 1
    reserve_after_s: float = RESERVE_AFTER_S
    node_pools: Sequence[Pool] = ()
    placeholder_namespace: str = "default"
    moves_per_hour: int = MOVES_AN_HOUR
    steer_plain_pods: bool = False
    enqueue_volcano_groups: bool = False
    mirror_namespace: str | None = None
    gpushare_compat: bool = False
    allow_scale_down: bool = False
    account_labels: tuple[str, ...] = ()
    routing: RoutingSettings = field(default_factory=RoutingSettings)
    view: ViewSettings = field(default_factory=ViewSettings)

    def __post_init__(self) -> None:
        check_label_keys(self.account_labels, "--account-label")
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
    def lease_s(self) -> int:
        given = self.election.lease_s if self.election else None
        return given or max(15, math.ceil(self.bind_deadline_s) + _RENEWAL_MARGIN_S)

    @property
    def loopback(self) -> str:
        """Where a server with no authority takes the scheduling verbs."""
        return self.host if is_loopback(self.host) else "::1" if self.host == "::" else "127.0.0.1"

    def peer_url(self, host: str) -> str:
        """Where a server with these settings takes the scheduling verbs."""
        host = f"[{host}]" if ":" in host else host
        if self.security:
            return f"https://{host}:{self.security.port}"
        return f"http://{host}:{self.port}"
