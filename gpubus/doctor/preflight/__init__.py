"""`gpubus doctor --preflight`: what an install would meet in this cluster. It only reads."""

from typing import Any

from msgspec import Struct

from gpubus.client.discovery import Access
from gpubus.doctor.findings import Finding
from gpubus.doctor.preflight.checks import examine
from gpubus.doctor.preflight.survey import survey
from gpubus.doctor.preflight.values import chart_values
from gpubus.doctor.preflight.workloads import Difference, differences


class Preflight(Struct):
    items: list[Finding]
    workloads: list[Difference]
    values: dict[str, Any]
    """For the chart: a trial, which takes no pod and no node until it is told to."""


async def preflight(access: Access) -> Preflight:
    async with access.cluster() as client:
        cluster = await survey(client)
    workloads = differences(cluster)
    return Preflight(examine(cluster, workloads), workloads, chart_values(cluster))
