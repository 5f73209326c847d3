"""The settings of `gpubus serve`."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from consumers.accounting.report import check_label_keys
from consumers.explain.scale_up import Pool
from consumers.leadership.lease import ElectionSettings
from consumers.placement.defrag.mover import MOVES_AN_HOUR
from consumers.placement.order import RESERVE_AFTER_S
from consumers.security.sources import FileSource, SecretSource
from consumers.state.view import ViewSettings
from pipeline.errors import UsageError, describe
from pipeline.request import DEFAULT_POLICY, PolicyName
from pipeline.routing import RoutingSettings

_RENEWAL_MARGIN_S = 3


@dataclass(frozen=True)
class WebhookSettings:
    """Only the webhook has TLS, and every other route is open to all."""

    port: int
    cert_file: Path
    key_file: Path

    def tls(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            raise UsageError(
                f"--tls-cert-file and --tls-key-file: {describe(error)}; give a matching PEM pair"
            ) from error
        return context


@dataclass(frozen=True)
class SecuritySettings:
    """All but the probes and metrics moves to this TLS port, where callers are checked."""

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
    election: ElectionSettings | None = None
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
        if self.election and self.election.lease_s < self.bind_deadline_s + _RENEWAL_MARGIN_S:
            raise UsageError(
                "the leader stops binding one bind deadline before its Lease ends; make "
                f"--leader-lease-seconds {_RENEWAL_MARGIN_S} more than --bind-deadline-seconds"
            )

    def peer_url(self, host: str) -> str:
        """Where a server with these settings takes the scheduling verbs."""
        host = f"[{host}]" if ":" in host else host
        if self.security:
            return f"https://{host}:{self.security.port}"
        return f"http://{host}:{self.port}"
