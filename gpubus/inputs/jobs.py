"""Job traces: who asked for which GPUs, when, and for how long."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpubus.inputs.pods import ListedPod, pod_in
from gpubus.inputs.table import Row, read_rows
from gpubus.inputs.text import read_text
from pipeline.errors import UsageError

_COLUMNS = ("job", "submit_s", "duration_s", "gpus_per_pod")
_OPTIONAL = ("team", "user", "pods", "gpu_milli", "cpu_milli", "memory_mib", "gpu_spec")
_IF_ABSENT = {"team": "default", "pods": "1", "cpu_milli": "0", "memory_mib": "0"}
_SHAPE = ("gpus_per_pod", "gpu_milli", "cpu_milli", "memory_mib", "gpu_spec")
_SUMS = ("total", "totals", "grand total", "sum")
_MAX_PODS, _MAX_GANG = 2_000_000, 900
_MAX_SECONDS = {"submit_s": 10**10, "duration_s": 10**9}


class TraceJob(NamedTuple):
    name: str
    team: str
    submit_s: int
    duration_s: int
    pods: int
    template: ListedPod
    """What each of its pods asks for."""
    gpus: float
    """The GPUs of all of its pods together."""
    user: str = ""


def load_jobs(path: Path) -> list[TraceJob]:
    """The file's jobs by their time, and then in file order. Raises UsageError."""
    jobs = sorted(_jobs(path), key=lambda job: job.submit_s)
    if not jobs:
        raise UsageError(f"{path} has no job; add a row for each under the header")
    return jobs


def _jobs(path: Path) -> Iterator[TraceJob]:
    templates: dict[object, tuple[ListedPod, float]] = {}
    names, total = set(), 0
    for given in read_rows(path, read_text(path), _COLUMNS, _OPTIONAL):
        row = Row(given.where, _IF_ABSENT | given.cells)
        if (name := row.text("job")) in names:
            raise UsageError(f"{row.where}: job {name[:40]!r} is there twice; rename or delete one")
        if name.lower().rstrip(":") in _SUMS:
            raise UsageError(
                f"{row.where} seems to sum up the others; delete it, or rename the job"
            )
        names.add(name)
        if (shape := tuple(map(row.cells.get, _SHAPE))) not in templates:
            templates[shape] = _template(row)
        template, gpus = templates[shape]
        pods, most = row.whole("pods"), _MAX_GANG if gpus else 1
        if not 1 <= pods <= most:
            cure = f"write a number from 1 to {most}" if gpus else "write 1 for a job without GPUs"
            raise UsageError(f"{row.where}: pods is {pods}; {cure}")
        if (total := total + pods) > _MAX_PODS:
            raise UsageError(f"{path} has over {_MAX_PODS} pods; replay a shorter time")
        submit_s, duration_s = _seconds(row, "submit_s"), _seconds(row, "duration_s")
        team = row.text("team").lower()  # As a namespace is.
        user = row.cells.get("user", "")
        yield TraceJob(name, team, submit_s, duration_s, pods, template, pods * gpus, user)


def _template(row: Row) -> tuple[ListedPod, float]:
    count = row.whole("gpus_per_pod")
    row = Row(row.where, {"gpu_milli": "1000" if count else "0"} | row.cells | {"name": "job"})
    pod = pod_in(row, "gpus_per_pod")._replace(name="")
    return pod, count and count * row.whole("gpu_milli") / 1000


def _seconds(row: Row, column: str) -> int:
    if (value := row.whole(column)) > (most := _MAX_SECONDS[column]):
        raise UsageError(f"{row.where}: {column} is {value}; write seconds, up to {most}")
    return value
