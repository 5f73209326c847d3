"""The check of the quotas."""

from collections.abc import Iterator

from gpubus.doctor.evidence import Evidence
from gpubus.doctor.findings import Finding, some
from pipeline.errors import GpubusError


def quotas(evidence: Evidence) -> Iterator[Finding]:
    """It has a row only when a quota is not enforced as it is written."""
    if not isinstance(evidence.status, GpubusError) and (found := evidence.status.quota_problems):
        text = f"{some(found)}: not all of the quota is enforced"
        yield Finding("warning", text, f"see gpubus quota. In {min(found)}, {found[min(found)]}")
