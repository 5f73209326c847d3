"""What `--sort-by` takes, for each table."""

from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller

from consumers.accounting.report import LABEL, Item
from consumers.api.accounts import Holder
from consumers.api.history import Entry
from consumers.api.models import NodeItem, PodItem
from consumers.explain.queue import QueueItem
from consumers.explain.quotas import QuotaItem
from consumers.explain.waste import NamespaceWaste, PodWaste
from gpubus.cli.listing import Columns
from gpubus.render.format import total
from gpubus.render.nodes import node_status
from gpubus.render.pods import JobUse, Use, pod_age_s
from gpubus.workloads.jobs import Job
from gpubus.workloads.serving import Serving
from pipeline.quotas import MEMORY

_NAMES = {"name": attrgetter("name"), "namespace": attrgetter("namespace")}

NODES: Columns[NodeItem] = {
    "name": lambda node: node.name,
    "node": lambda node: node.name,
    "status": node_status,
    "model": lambda node: next((gpu.model for gpu in node.gpus), None),
    "gpus": lambda node: len(node.gpus),
    "booked": lambda node: sum(gpu.booked_mib for gpu in node.gpus),
    "used": lambda node: total(gpu.measured_mib for gpu in node.gpus),
}
PODS: Columns[PodItem] = {
    **_NAMES,
    "pod": lambda pod: pod.name,
    "node": lambda pod: pod.node,
    "booked": lambda pod: Use.of(pod.gpus).booked_mib,
    "used": lambda pod: Use.of(pod.gpus).used_mib,
    "idle": lambda pod: Use.of(pod.gpus).idle_mib,
    "load": lambda pod: Use.of(pod.gpus).utilization_percent,
    "age": pod_age_s,
    "owner": lambda pod: pod.owner,
}
JOB_USES: Columns[JobUse] = {
    "name": lambda each: each.job.name,
    "job": lambda each: each.job.name,
    "namespace": lambda each: each.job.namespace,
    "status": lambda each: each.job.status,
    "booked": lambda each: each.use.booked_mib if each.use else None,
    "used": lambda each: each.use.used_mib if each.use else None,
    "idle": lambda each: each.use.idle_mib if each.use else None,
    "load": lambda each: each.use.utilization_percent if each.use else None,
    "age": lambda each: -each.job.creation_timestamp,
}
JOBS: Columns[Job] = {
    **_NAMES,
    "status": lambda job: job.status,
    "trainer": lambda job: job.trainer,
    "duration": lambda job: int(job.duration.removesuffix("s")),
    "gpus": lambda job: job.request_gpus,
    "held": lambda job: job.allocated_gpus,
    "age": lambda job: -job.creation_timestamp,
}
SERVINGS: Columns[Serving] = {
    **_NAMES,
    "type": lambda each: each.type,
    "version": lambda each: each.version,
    "status": lambda each: each.status,
    "ready": lambda each: each.available_instances,
    "gpus": lambda each: each.request_gpus,
    "age": lambda each: -each.creation_timestamp,
}
QUEUE: Columns[QueueItem] = {
    **_NAMES,
    "priority": lambda item: item.priority,
    "gpus": lambda item: item.gpus,
    "waited": lambda item: item.waited_seconds,
    "reason": lambda item: item.reason,
}
IDLE_PODS: Columns[PodWaste] = {
    "name": lambda each: each.pod,
    "pod": lambda each: each.pod,
    "namespace": lambda each: each.namespace,
    "node": lambda each: each.node,
    "gpus": lambda each: each.gpus,
    "idle": lambda each: each.idle_gpu_hours,
    "load": lambda each: each.mean_load_percent,
    "peak": lambda each: each.peak_mib,
    "booked": lambda each: each.booked_mib,
}
IDLE_NAMESPACES: Columns[NamespaceWaste] = {
    "name": lambda each: each.namespace,
    "namespace": lambda each: each.namespace,
    "pods": lambda each: each.pods,
    "gpus": lambda each: each.gpus,
    "idle": lambda each: each.idle_gpu_hours,
    "unused": lambda each: each.unused_mib,
}

# Times and the indexes of cards rise, as they do without --sort-by.
DECISIONS: Columns[Entry] = {
    "time": lambda entry: -entry.time.timestamp(),
    "what": lambda entry: entry.kind,
    "node": lambda entry: entry.node,
    "gpu": lambda entry: max((-i for i in entry.gpu_indexes if i is not None), default=None),
    "pod": lambda entry: entry.pod,
}
HOLDERS: Columns[Holder] = {
    "gpu": lambda each: None if each.gpu is None else -each.gpu,
    "model": lambda each: each.model,
    "pod": lambda each: each.pod,
    "share": lambda each: each.gpu_share,
    "since": lambda each: -each.started_at.timestamp(),
}


def _memory(figure: str) -> Callable[[QuotaItem], int | None]:
    """Figures of different units do not compare, so a quota that counts no memory comes last."""
    return lambda item: next((getattr(e, figure) for e in item.limits if e.unit == MEMORY), None)


QUOTAS: Columns[QuotaItem] = {
    **_NAMES,
    "quota": lambda item: item.key,
    "min": _memory("min"),
    "max": _memory("max"),
    "booked": _memory("used"),
    "borrows": _memory("borrowed"),
    "lends": _memory("lent"),
    "waiting": lambda item: item.waiting_pods,
    "over-quota": lambda item: item.stopped_pods,
}


def bill_columns(by: Sequence[str], *, priced: bool) -> Columns[Item]:
    fields = {key.removeprefix(LABEL).lower(): key for key in by} | {k.lower(): k for k in by}
    fields |= {"gpu-hours": "gpu_hours", "used": "used_gpu_hours"}
    fields |= {"cost": "cost"} if priced else {}
    return {name: methodcaller("get", field) for name, field in fields.items()}
