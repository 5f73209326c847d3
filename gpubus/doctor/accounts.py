"""The check that no records of the accounts were lost."""

from collections.abc import Iterator

from gpubus.doctor.evidence import Evidence
from gpubus.doctor.findings import Finding, UncheckedError
from gpubus.render.report import utc_span
from pipeline.errors import GpubusError

_CURE = (
    "restore a backup with gpubus accounts import FILE; "
    "if there is none, run gpubus accounts accept-loss"
)


def accounts(evidence: Evidence) -> Iterator[Finding]:
    """It has a row only when records were lost, or when a loss could not be noticed."""
    if isinstance(status := evidence.status, GpubusError):
        return
    for each in status.lost_accounts:
        text = f"the records {utc_span(each.since, each.until)} were lost, so bills are too low"
        yield Finding("problem", text, _CURE)
    if status.witness_problem:
        raise UncheckedError(f"a loss of records would not be noticed: {status.witness_problem}")
