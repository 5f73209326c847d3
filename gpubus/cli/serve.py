"""`gpubus serve`."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from consumers.leadership.settings import DEFAULT_NAMESPACE, ElectionSettings
from gpubus.cli.options import flag
from gpubus.cli.running import KafkaFlags, Level, run_on_kafka, tune_collector
from gpubus.server_settings import SecuritySettings, ServerSettings, WebhookSettings
from pipeline.errors import UsageError

_election_flag = partial(flag, rich_help_panel="High availability")
_tls_flag = partial(flag, rich_help_panel="TLS")
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,241}[a-z0-9])?")


def serve(
    settings: ServerSettings,
    kafka: KafkaFlags,
    namespace: Annotated[
        str | None, _election_flag("namespace", "Where the Lease and the Secrets are.")
    ] = None,
    leader_elect: Annotated[
        bool,
        _election_flag("leader-elect", "Without it, two servers over-book.", " /--no-leader-elect"),
    ] = True,
    advertise_host: Annotated[
        str | None, _election_flag("advertise-host", "Where other servers reach this one.")
    ] = None,
    leader_lease_seconds: Annotated[
        int | None,
        _election_flag(
            "leader-lease-seconds",
            "Silence that ends a lead; 15, or more for a long bind deadline.",
            min=4,
            max=600,
        ),
    ] = None,
    tls_secret: Annotated[
        str | None, _tls_flag("tls-secret", "Make and renew certificates here.")
    ] = None,
    tls_name: Annotated[
        list[str] | None, _tls_flag("tls-name", "A host for them; gpubus.NAMESPACE.svc if none.")
    ] = None,
    tls_cert_file: Annotated[
        Path | None, _tls_flag("tls-cert-file", "Or serve TLS with this certificate.")
    ] = None,
    tls_key_file: Annotated[Path | None, _tls_flag("tls-key-file", "Its key.")] = None,
    tls_ca_file: Annotated[
        Path | None, _tls_flag("tls-ca-file", "Its authority, and the scheduler's.")
    ] = None,
    scheduler_common_name: Annotated[
        str, _tls_flag("scheduler-common-name", "In the scheduler's client certificate.")
    ] = "gpubus-scheduler",
    webhook_port: Annotated[
        int, _tls_flag("webhook-port", "The port that has TLS.", min=1, max=65535)
    ] = 8443,
    log_level: Level = "info",
) -> None:
    """Answer kube-scheduler from the live view of the cluster."""
    from consumers.security.sources import FileSource, SecretSource
    from gpubus import server

    _check_names(
        namespace=namespace, mirror_namespace=settings.mirror_namespace, tls_secret=tls_secret
    )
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
        webhook = WebhookSettings(webhook_port, tls_cert_file, tls_key_file)
    elif tls_cert_file or tls_key_file or tls_ca_file:
        raise UsageError("the webhook needs a pair; give --tls-cert-file and --tls-key-file")
    if leader_elect:
        election = ElectionSettings(
            namespace=namespace or DEFAULT_NAMESPACE,
            advertise_host=advertise_host or None,
            lease_s=leader_lease_seconds,
        )
    settings = replace(
        settings,
        webhook=webhook,
        security=security,
        election=election,
        placeholder_namespace=namespace or "default",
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
