"""The pod list of the openb trace, as Kubernetes pods."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpubus.inputs.table import Row, read_rows
from gpubus.inputs.text import read_text
from pipeline.errors import UsageError
from pipeline.events import MAX_CARDS
from pipeline.manifests import HAMI_CORES, HAMI_PERCENTAGE
from pipeline.request import GPU_RESOURCE

_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")


def trace_rows(path: Path) -> Iterator[Row]:
    return read_rows(path, read_text(path), _COLUMNS, ("gpu_spec",))


def allowed_models(row: Row) -> list[str]:
    return list(filter(None, map(str.strip, re.split("[|,]", row.cells.get("gpu_spec", "")))))


def trace_manifest(row: Row, count_column: str = "num_gpu") -> dict[str, Any]:
    """A fraction of a GPU becomes that percentage of a card's memory and of its compute."""
    count = row.whole(count_column)
    if count > MAX_CARDS:
        raise UsageError(
            f"{row.where}: {count_column} is {count}; write a number up to {MAX_CARDS}"
        )
    milli = row.whole("gpu_milli") if count or row.cells.get("gpu_milli") else 0
    if milli and not count:
        raise UsageError(
            f"{row.where}: gpu_milli is {milli} but {count_column} is 0; correct one of them"
        )
    if count and (not 0 < milli <= 1000 or milli % 10):
        raise UsageError(f"{row.where}: gpu_milli is {milli}; write a multiple of 10 up to 1000")
    limits = {GPU_RESOURCE: str(count)} if count else {}
    if count and milli < 1000:
        limits |= dict.fromkeys((HAMI_PERCENTAGE, HAMI_CORES), str(milli // 10))
    requests = {"cpu": f"{row.whole('cpu_milli')}m", "memory": f"{row.whole('memory_mib')}Mi"}
    models = ",".join(allowed_models(row))
    container = {
        "name": "main",
        "image": "none",
        "resources": {"limits": limits, "requests": requests},
    }
    return {
        "metadata": {
            "name": row.text("name"),
            "annotations": {"nvidia.com/use-gputype": models} if models else {},
        },
        "spec": {"containers": [container]},
    }
