"""`gpubus serve`."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

from gpubus.cli.accounts import AccountLabel
from gpubus.cli.options import (
    GpushareCompat,
    GpushareUnitFlag,
    Kubeconfig,
    Level,
    Policy,
    flag,
    with_flags,
    with_kafka_flags,
)
from gpubus.cli.routing import (
    SHARE_NODES,
    LeaveScheduler,
    MapResource,
    RoutingFlag,
    ShareNodeSelector,
    routing_settings,
)
from gpubus.cli.running import run_on_kafka, tune_collector
from gpubus.cli.scheduling import scheduling_flags
from gpubus.scheduling_flags import SchedulingFlags
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import UsageError
from pipeline.request import DEFAULT_POLICY

_CLUSTER = {"rich_help_panel": "High availability"}
_TLS = {"rich_help_panel": "TLS"}
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,241}[a-z0-9])?")


@with_kafka_flags
@with_flags(scheduling_flags, "scheduling")
def serve(
    kafka: KafkaSettings,
    *,
    scheduling: SchedulingFlags,
    kubeconfig: Kubeconfig = None,
    host: Annotated[str, flag("host", "Address to listen on; empty for all.")] = "127.0.0.1",
    port: Annotated[int, flag("port", "Port to listen on.", min=1, max=65535)] = 8080,
    policy: Policy = DEFAULT_POLICY,
    gpushare_unit: GpushareUnitFlag = "GiB",
    mirror_namespace: Annotated[
        str | None, flag("mirror-namespace", "Keep GpuNodes, GpuPods and node Leases here.")
    ] = None,
    gpushare_compat: GpushareCompat = False,
    namespace: Annotated[
        str | None, flag("namespace", "Where the Lease and the Secrets are.", **_CLUSTER)
    ] = None,
    leader_elect: Annotated[
        bool,
        flag(
            "leader-elect", "Without it, two servers over-book.", " /--no-leader-elect", **_CLUSTER
        ),
    ] = True,
    advertise_host: Annotated[
        str | None, flag("advertise-host", "Where other servers reach this one.", **_CLUSTER)
    ] = None,
    leader_lease_seconds: Annotated[
        int | None,
        flag(
            "leader-lease-seconds",
            "Silence that ends a lead; 15, or more for a long bind deadline.",
            min=4,
            max=600,
            **_CLUSTER,
        ),
    ] = None,
    tls_secret: Annotated[
        str | None, flag("tls-secret", "Make and renew certificates here.", **_TLS)
    ] = None,
    tls_name: Annotated[
        list[str] | None, flag("tls-name", "A host for them; gpubus.NAMESPACE.svc if none.", **_TLS)
    ] = None,
    tls_cert_file: Annotated[
        Path | None, flag("tls-cert-file", "Or serve TLS with this certificate.", **_TLS)
    ] = None,
    tls_key_file: Annotated[Path | None, flag("tls-key-file", "Its key.", **_TLS)] = None,
    tls_ca_file: Annotated[
        Path | None, flag("tls-ca-file", "Its authority, and the scheduler's.", **_TLS)
    ] = None,
    scheduler_common_name: Annotated[
        str, flag("scheduler-common-name", "In the scheduler's client certificate.", **_TLS)
    ] = "gpubus-scheduler",
    webhook_port: Annotated[
        int, flag("webhook-port", "The port that has TLS.", min=1, max=65535, **_TLS)
    ] = 8443,
    log_level: Level = "info",
    allow_scale_down: Annotated[
        bool, flag("allow-scale-down", "Let autoscalers remove share nodes that hold bookings.")
    ] = False,
    account_label: AccountLabel = None,
    routing: RoutingFlag = "all",
    leave_scheduler: LeaveScheduler = None,
    map_resource: MapResource = None,
    share_node_selector: ShareNodeSelector = SHARE_NODES,
) -> None:
    """Answer kube-scheduler from the live view of the cluster."""
    from consumers.leadership.home import DEFAULT_NAMESPACE
    from consumers.leadership.lease import ElectionSettings
    from consumers.security.sources import FileSource, SecretSource
    from consumers.state.view import ViewSettings
    from gpubus import server
    from gpubus.server_settings import SecuritySettings

    _check_names(namespace=namespace, mirror_namespace=mirror_namespace, tls_secret=tls_secret)
    webhook = security = election = None
    if tls_secret:
        if tls_cert_file or tls_key_file or tls_ca_file:
            raise UsageError("--tls-secret makes the certificates; drop it, or the --tls files")
        if namespace is None:
            raise UsageError(
                "--tls-secret keeps an object in the cluster; say where with --namespace"
            )
        hosts = tls_name or [f"gpubus.{namespace}.svc"]
        if not all(each and each.isascii() for each in hosts):
            raise UsageError("--tls-name: write a DNS name or an IP address")
        if not 0 < len(scheduler_common_name.encode()) <= 64:
            raise UsageError("--scheduler-common-name: write 1 to 64 characters")
        secret = SecretSource(namespace, tls_secret, hosts, scheduler_common_name)
        security = SecuritySettings(webhook_port, secret, scheduler_common_name)
    elif tls_cert_file and tls_key_file and tls_ca_file:
        files = FileSource(tls_cert_file, tls_key_file, tls_ca_file)
        security = SecuritySettings(webhook_port, files, scheduler_common_name)
    elif tls_cert_file and tls_key_file:
        webhook = server.WebhookSettings(webhook_port, tls_cert_file, tls_key_file)
    elif tls_cert_file or tls_key_file or tls_ca_file:
        raise UsageError("the webhook needs a pair; give --tls-cert-file and --tls-key-file")
    if leader_elect:
        election = ElectionSettings(
            namespace=namespace or DEFAULT_NAMESPACE,
            advertise_host=advertise_host or None,
            lease_s=leader_lease_seconds,
        )
    settings = server.ServerSettings(
        kubeconfig=kubeconfig,
        host=host,
        port=port,
        policy=policy,
        mirror_namespace=mirror_namespace,
        gpushare_compat=gpushare_compat,
        routing=routing_settings(routing, leave_scheduler, map_resource, share_node_selector),
        allow_scale_down=allow_scale_down,
        account_labels=tuple(account_label or ()),
        webhook=webhook,
        security=security,
        election=election,
        placeholder_namespace=namespace or "default",
        **scheduling.settings(ViewSettings(gpushare_unit=gpushare_unit)),
    )
    tune_collector()
    run_on_kafka(kafka, partial(server.serve, settings), log_level)


def _check_names(**names: str | None) -> None:
    for key, name in names.items():
        if name is not None and not _NAME.fullmatch(name):
            raise UsageError(
                f"--{key.replace('_', '-')}: {name!r} is no Kubernetes name; "
                "use lower-case letters, digits and dashes"
            )
