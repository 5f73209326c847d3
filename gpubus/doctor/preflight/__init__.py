"""`gpubus doctor --preflight`: what an install would meet in this cluster. It only reads."""

from typing import Any

from msgspec import Struct

from gpubus.client.discovery import Access
from gpubus.doctor.findings import Finding
from gpubus.doctor.preflight.checks import examine
from gpubus.doctor.preflight.gangs import splits
from gpubus.doctor.preflight.survey import survey
from gpubus.doctor.preflight.values import chart_values
from gpubus.doctor.preflight.workloads import Difference, differences
from pipeline.errors import GpubusError
from pipeline.events import MalformedError
from pipeline.kube.client import ApiError


class Preflight(Struct):
    items: list[Finding]
    workloads: list[Difference]
    values: dict[str, Any]
    """For the chart: a trial, which takes no pod and no node until it is told to."""


async def preflight(access: Access) -> Preflight:
    async with access.cluster() as client:
        try:
            cluster = await survey(client)
        except (ApiError, MalformedError) as error:  # Values from a part would be a guess.
            cure = "check --kubeconfig, whose user must be able to read what an installer does"
            raise GpubusError(f"{error}; {cure}") from error
        split = await splits(cluster, client)
    workloads = differences(cluster)
    return Preflight(examine(cluster, workloads, split), workloads, chart_values(cluster))
