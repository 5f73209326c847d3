"""Checks of the server: its bus, accounts, webhook and certificates."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from http import HTTPStatus

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from gpubus.doctor.evidence import Evidence, Workload, component, own_hook
from gpubus.doctor.findings import Finding, UncheckedError, denied, known, missing, some
from gpubus.render.report import utc_span
from pipeline.errors import GpubusError
from pipeline.kube.client import ApiError

_REINSTALL = "run helm upgrade again, which restores it"
_BLIND_S = 10
_DAY_S = 86400
_SOON_S = 7 * _DAY_S


def server(evidence: Evidence) -> Iterator[Finding]:
    status = evidence.status
    if isinstance(status, GpubusError) and denied(status):
        yield Finding("unchecked", str(status))
    elif isinstance(status, GpubusError):
        yield Finding("problem", str(status), "start the server, or read its log")
    elif status.waiting_for:
        waits = " and ".join(status.waiting_for)
        yield Finding("problem", f"it is still waiting for {waits}", "its log names the cause")
    elif not status.has_leader:
        cure = f"check that it may update the Lease {status.namespace}/gpubus; its log says"
        yield Finding("problem", "no server is the leader, so no GPU pod is bound", cure)
    else:
        yield Finding("ok", "ready, with an elected leader" if status.namespace else "ready, alone")
    failing = defaultdict(list)
    for pod in known(evidence.workloads):
        if (part := component(pod)) and not _ready(pod):
            failing[part, pod.metadata.namespace].append(pod)
    for (part, namespace), pods in failing.items():
        names = some([pod.metadata.name for pod in pods])
        cure = f"see kubectl -n {namespace} describe pod {pods[0].metadata.name}, and its log"
        yield Finding("problem", f"{part} not ready: {names} ({_cause(pods[0])})", cure)


def _ready(pod: Workload) -> bool:
    return pod.status.holds("Ready") or pod.metadata.deletion_timestamp is not None


def _cause(pod: Workload) -> str:
    for container in pod.status.container_statuses:
        if stopped := container.last_state.terminated or container.state.waiting:
            return stopped.message.strip().rpartition("\n")[2] or stopped.reason
    return next((c.message for c in pod.status.conditions if c.message), "it is starting")


def topics(evidence: Evidence) -> Iterator[Finding]:
    status = known(evidence.status)
    if status.topic_problem:
        cause, _, cure = status.topic_problem.partition("; ")
        yield Finding("problem", cause, cure or "check that Kafka runs and can be reached")
    elif status.bus_blind_seconds > _BLIND_S:
        text = f"a partition has not been read to its end for {status.bus_blind_seconds:.0f} s"
        yield Finding("problem", text, "check that every partition has a leader")
    else:
        yield Finding("ok", "they have the right settings, and are read to their end")
    if status.accounts_problem:
        cause, _, cure = status.accounts_problem.partition("; ")
        text = f"{cause}. Scheduling goes on, but gpubus report will lack that time"
        yield Finding("warning", text, cure or "see docs/accounts.md")
    pods = [] if isinstance(evidence.workloads, GpubusError) else evidence.workloads
    volumes = (each for pod in pods if component(pod) == "broker" for each in pod.spec.volumes)
    if any(each.name == "data" and each.empty_dir is not None for each in volumes):
        text = "the chart's Kafka has no volume, so the accounts go when its pod is replaced"
        cure = "export them, set kafka.persistence.enabled=true, and import them"
        yield Finding("warning", text, cure)
    for pod in pods:
        if component(pod) == "kafka" and pod.spec.containers[0].name == "kafka":
            text = "the old broker, which has no login, still runs"
            logs = f"kubectl -n {pod.metadata.namespace} logs -l app.kubernetes.io/component=kafka"
            yield Finding("warning", text, f"finish the upgrade; `{logs}` says what it waits for")


def accounts(evidence: Evidence) -> Iterator[Finding]:
    """It has a row only when records were lost, or when a loss could not be noticed."""
    if isinstance(status := evidence.status, GpubusError):
        return
    cure = (
        "restore a backup with gpubus accounts import FILE; "
        "if there is none, run gpubus accounts accept-loss"
    )
    for each in status.lost_accounts:
        text = f"the records {utc_span(each.since, each.until)} were lost, so bills are too low"
        yield Finding("problem", text, cure)
    if status.witness_problem:
        raise UncheckedError(f"a loss of records would not be noticed: {status.witness_problem}")


def webhook(evidence: Evidence) -> Iterator[Finding]:
    if (hook := own_hook(known(evidence.registrations))) is None:
        text = "the MutatingWebhookConfiguration gpubus is missing, so GPU pods pass us by"
        yield Finding("problem", text, _REINSTALL)
        return
    if hook.failure_policy != "Fail":
        text = "it fails open, so while the server is down GPU pods go unbooked"
        yield Finding("problem", text, "set its failurePolicy to Fail")
    if not hook.match_conditions:
        yield Finding("problem", "it is called for pods without GPUs too", _REINSTALL)
    for other in known(evidence.registrations):
        if "hami" in other.metadata.name.split("-"):
            text = f"{other.metadata.name} sends GPU pods to HAMi's scheduler"
            yield Finding("problem", text, "uninstall HAMi, as docs/migrating.md describes")
    routed = evidence.routed
    if isinstance(routed, ApiError) and routed.status == HTTPStatus.INTERNAL_SERVER_ERROR:
        cure = "let the API server reach the server's TLS port, through any firewall or policy"
        yield Finding("problem", f"no GPU pod can be created: {routed}", cure)
    elif known(routed):
        yield Finding("ok", "it routes a trial GPU pod to the scheduler gpubus")
    else:
        cure = "check the labels of the namespace default, and other webhooks"
        yield Finding("problem", "a trial GPU pod was not routed to the scheduler gpubus", cure)


def certificates(evidence: Evidence) -> Iterator[Finding]:
    hook = own_hook(known(evidence.registrations))
    bundle = _parsed(hook.client_config.ca_bundle) if hook else []
    if hook and not bundle:
        cure = "let the server patch the MutatingWebhookConfiguration gpubus; its log says why not"
        yield Finding("problem", "the webhook's caBundle holds no certificate", cure)
    status = evidence.status
    left = {} if isinstance(status, GpubusError) else dict(status.certificate_seconds_left)
    if bundle:
        left["authority"] = max(_left(each, evidence) for each in bundle)
    pem = evidence.scheduler_certificate
    if isinstance(pem, bytes) and (own := _parsed(pem)):
        left["scheduler"] = _left(own[0], evidence)
        if bundle and not any(_issued(own[0], root) for root in bundle):
            cure = (
                "let the server update the Secret gpubus-tls-scheduler; then restart the scheduler"
            )
            yield Finding("problem", "the scheduler's certificate is from another authority", cure)
    cure = "renew it; if gpubus made it, the server's log says why it could not"
    for name, seconds in left.items():
        if seconds <= 0:
            yield Finding("problem", f"the {name}'s certificate has expired", cure)
        elif seconds < _SOON_S:
            text = f"the {name}'s certificate expires in {seconds / 3600:.0f} hours"
            yield Finding("warning", text, cure)
    if isinstance(pem, GpubusError) and not missing(pem):
        yield Finding("unchecked", f"the scheduler's: {pem}")
    if not left:
        raise UncheckedError("none was found")
    yield Finding("ok", f"the first to expire has {min(left.values()) / _DAY_S:.0f} days left")


def _parsed(pem: bytes) -> list[x509.Certificate]:
    with contextlib.suppress(ValueError):
        return x509.load_pem_x509_certificates(pem)
    return []


def _left(certificate: x509.Certificate, evidence: Evidence) -> float:
    return certificate.not_valid_after_utc.timestamp() - evidence.now


def _issued(certificate: x509.Certificate, root: x509.Certificate) -> bool:
    with contextlib.suppress(ValueError, InvalidSignature):
        certificate.verify_directly_issued_by(root)
        return True
    return False


def guards(evidence: Evidence) -> Iterator[Finding]:
    if not known(evidence.status).checks_callers:
        text = "any program on the server's machine may bind; that suits only a trial"
        yield Finding("warning", text, "install the chart, or give the server --tls-secret")
    elif all(policy.metadata.name != "gpubus" for policy in known(evidence.policies)) or not any(
        binding.spec.policy_name == "gpubus" and "Deny" in binding.spec.validation_actions
        for binding in known(evidence.policy_bindings)
    ):
        yield Finding(
            "problem", "no admission policy stops tenants from forging bookings", _REINSTALL
        )
    else:
        yield Finding("ok", "callers are checked, and only gpubus may write a booking")
