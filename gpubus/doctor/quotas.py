"""Checks of the teams and quotas."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from gpubus.doctor.evidence import Evidence
from gpubus.doctor.findings import Finding, some
from pipeline.errors import GpubusError

_ROWS = 20


def quotas(evidence: Evidence) -> Iterator[Finding]:
    """It has rows only when a budget does not hold as it is written, or leaves someone out."""
    if isinstance(status := evidence.status, GpubusError):
        return
    troubled = defaultdict(list)
    for name, problems in status.quota_problems.items():
        for problem in problems.splitlines():
            troubled[problem].append(name)
    for problem, names in islice(troubled.items(), _ROWS):
        yield _warning(f"{some(names)}: {problem}")
    if len(troubled) > _ROWS:
        yield _warning("there are more problems than these")
    for note in status.team_notes:
        yield _warning(note.removesuffix("."))
    if names := status.teamless_namespaces:
        text = f"in no team, and so without a guarantee, but using GPUs: {some(names)}"
        yield Finding("warning", text, "add each namespace to a Team, or give it an elastic quota")


def _warning(text: str) -> Finding:
    cause, parted, cure = text.rpartition("; ")
    return Finding("warning", *((cause, cure) if parted else (text, "see gpubus quota")))
