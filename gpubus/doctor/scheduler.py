"""Checks of the second kube-scheduler."""

import contextlib
import re
from collections.abc import Iterator

import msgspec
from msgspec import field

from consumers.scheduler.gang_plans import ASSEMBLE_S
from gpubus.doctor.evidence import SCHEDULER, Evidence, component, minor_of
from gpubus.doctor.findings import Finding, UncheckedError, known, missing, some
from pipeline.device_classes import CLAIMS_ON_1_34, RIGHTS
from pipeline.errors import GpubusError, describe
from pipeline.kube.objects import KubeStruct
from pipeline.manifests import HAMI_MEMORY, RESOURCES
from pipeline.request import GPU_RESOURCE, SCHEDULER_NAME

_UNREACHED = re.compile(r'Post "http|Failed \w+ with extender')
_UNIT_S = {"ms": 0.001, "h": 3600, "m": 60, "s": 1}


class _Resource(KubeStruct):
    name: str
    ignored_by_scheduler: bool = False


class _Extender(KubeStruct):
    filter_verb: str = ""
    bind_verb: str = ""
    ignorable: bool = False
    http_timeout: str = "5s"
    managed_resources: tuple[_Resource, ...] = ()
    tls_config: dict[str, object] = field(default_factory=dict)

    @property
    def timeout_s(self) -> float:
        parts = re.findall(r"([\d.]+)(ms|h|m|s)", self.http_timeout)
        return sum(float(number) * _UNIT_S[unit] for number, unit in parts)


class _Profile(KubeStruct):
    scheduler_name: str = "default-scheduler"
    percentage_of_nodes_to_score: int | None = None


class _Config(KubeStruct):
    percentage_of_nodes_to_score: int = 0
    profiles: tuple[_Profile, ...] = ()
    extenders: tuple[_Extender, ...] = ()


def scheduler(evidence: Evidence) -> Iterator[Finding]:
    if evidence.scheduler_alive is False or missing(evidence.scheduler_alive):
        text = f"nothing renews the Lease {SCHEDULER}, so GPU pods stay Pending with no event"
        yield Finding("problem", text, "check the scheduler's pod, and read its log")
    pods = [] if isinstance(evidence.gpu_pods, GpubusError) else evidence.gpu_pods
    if stuck := {
        f"{p.namespace}/{p.name}": p.reason for p in pods if _UNREACHED.search(p.reason or "")
    }:
        text = f"it could not call the server for {some(stuck)}: {next(iter(stuck.values()))}"
        yield Finding("problem", text, "if the authority has changed, restart the scheduler")
    for check in (_skew, _device_classes):
        with contextlib.suppress(UncheckedError):  # These have a row only if they find something.
            yield from check(evidence)
    if evidence.scheduler_config is None:
        raise UncheckedError("its configuration was not found; give --scheduler-config FILE")
    try:
        config = msgspec.yaml.decode(known(evidence.scheduler_config), type=_Config)
    except msgspec.DecodeError as error:
        text = f"its configuration cannot be read ({describe(error)})"
        yield Finding("problem", text, "give a KubeSchedulerConfiguration in YAML")
        return
    for text, cure in _faults(config, evidence):
        yield Finding("problem", text, cure)
    if any(each.bind_verb and each.timeout_s <= ASSEMBLE_S for each in config.extenders):
        text = "single pods work, but it gives up on a gang's members while they wait in bind"
        cure = "give the entry with bindVerb httpTimeout: 75s, and move filterVerb to the 5 s one"
        yield Finding("warning", text, cure)
    yield Finding("ok", "its configuration is right")


def _skew(evidence: Evidence) -> Iterator[Finding]:
    """Rendered with no cluster to ask, the chart takes Helm's own version of Kubernetes."""
    version, pods = known(evidence.version), known(evidence.workloads)
    for image in {pod.spec.containers[0].image for pod in pods if component(pod) == "scheduler"}:
        own, clusters = minor_of(image), minor_of(version)
        if own and clusters and clusters - own not in (0, 1):
            cure = "run helm upgrade again, or set scheduler.image.tag to the cluster's version"
            yield Finding("warning", f"{image} does not suit Kubernetes {version}", cure)


def _device_classes(evidence: Evidence) -> Iterator[Finding]:
    classes = known(evidence.device_classes)
    nodes, gpu_nodes = known(evidence.nodes), known(evidence.gpu_nodes)
    named = [c.metadata.name for c in classes if c.spec.extended_resource_name == GPU_RESOURCE]
    listing = {node.metadata.name for node in nodes if HAMI_MEMORY in node.status.allocatable}
    if named and (bare := {node.name for node in gpu_nodes if node.mode == "share"} - listing):
        text = (
            f"the DeviceClass {some(named)} has extendedResourceName: {GPU_RESOURCE}, so no share "
            f"is scheduled on {some(bare)}, whose capacity does not list {HAMI_MEMORY}"
        )
        yield Finding("problem", text, f"{RIGHTS}, as helm upgrade does; or remove that field")
    if named and isinstance(evidence.version, str) and minor_of(evidence.version) == 34:
        text = f"{CLAIMS_ON_1_34}, as {some(named)} does"
        yield Finding("warning", text, "remove that field, or upgrade Kubernetes")


def _faults(config: _Config, evidence: Evidence) -> Iterator[tuple[str, str]]:
    profile = next((p for p in config.profiles if p.scheduler_name == SCHEDULER_NAME), None)
    if profile is None:
        yield "no profile takes the pods that the webhook routes", "add schedulerName: gpubus"
    elif (profile.percentage_of_nodes_to_score or config.percentage_of_nodes_to_score) != 100:
        yield "it samples nodes, and may miss the only fit", "set percentageOfNodesToScore: 100"
    entry = next((each for each in config.extenders if each.bind_verb), None)
    if entry is None or not any(each.filter_verb for each in config.extenders):
        yield "no extender entry books the cards", "give one both filterVerb and bindVerb"
        return
    if entry.ignorable:
        yield "while the server is down it binds pods with no card", "set ignorable: false"
    ignored = {each.name for each in entry.managed_resources if each.ignored_by_scheduler}
    if lacking := set(RESOURCES) - ignored:
        cure = "list them in managedResources, with ignoredByScheduler: true"
        yield f"it does not leave {some(lacking)} to gpubus", cure
    if isinstance(status := evidence.status, GpubusError):
        return
    if entry.timeout_s <= status.bind_deadline_seconds:
        yield (
            "it gives up on binds that are still under way",
            "raise httpTimeout above --bind-deadline-seconds",
        )
    if status.checks_callers and not entry.tls_config.keys() & {"certFile", "certData"}:
        yield "it shows the server no certificate", "set tlsConfig.certFile and keyFile"
