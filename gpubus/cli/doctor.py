"""`gpubus doctor`."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from gpubus.cli.options import AccessFlags, flag
from gpubus.cli.output import Output, Report
from gpubus.stack_file import RUN_DIR
from pipeline.errors import GpubusError, UsageError, describe

if TYPE_CHECKING:
    from gpubus.client.discovery import Access
    from gpubus.doctor.findings import Finding
    from gpubus.doctor.preflight import Preflight


def doctor(
    access: AccessFlags,
    scheduler_config: Annotated[
        Path | None, flag("scheduler-config", "If the scheduler is not the chart's.")
    ] = None,
    output: Output = "table",
    preflight: Annotated[
        bool, flag("preflight", "Before an install: read the cluster, and print its values.")
    ] = False,
    write_values: Annotated[
        Path | None, flag("write-values", "With --preflight, save them in this new file.")
    ] = None,
    smoke: Annotated[
        bool, flag("smoke", "Run a small pod on a share node, and check that it sees its card.")
    ] = False,
    node: Annotated[str | None, flag("node", "With --smoke, the node to try.")] = None,
) -> None:
    """Check a live install, or a cluster before one, and name the cure for each finding."""
    from gpubus.doctor import report
    from gpubus.doctor.smoke import smoke as try_a_pod

    if preflight and smoke:
        raise UsageError("--preflight is for before an install, and --smoke for after; give one")
    if write_values and not preflight:
        raise UsageError("--write-values saves what --preflight finds; add that flag")
    if node and not smoke:
        raise UsageError("--node says where --smoke runs its pod; add that flag")
    if preflight:
        found = _preflight(access, write_values)
        findings = found.items
        Report(found, lambda page: report.draw_preflight(page, found)).print(output)
    else:
        findings = (
            [asyncio.run(try_a_pod(access, node))] if smoke else _check(access, scheduler_config)
        )
        Report({"items": findings}, lambda page: report.draw_findings(page, findings)).print(output)
    if problems := sum(finding.level == "problem" for finding in findings):
        raise GpubusError(f"found {problems} problem(s)")


def _check(access: "Access", scheduler_config: Path | None) -> list["Finding"]:
    from gpubus.doctor.evidence import gather
    from gpubus.doctor.report import examine

    config_folder = access.config_file().parent
    if scheduler_config is None and config_folder.name == RUN_DIR:  # The local stack's.
        scheduler_config = config_folder / "gpu-scheduler.yaml"
    return examine(asyncio.run(gather(access, scheduler_config)))


def _preflight(access: "Access", file: Path | None) -> "Preflight":
    from gpubus.doctor.preflight import preflight

    found = asyncio.run(preflight(access))
    if file:
        try:
            with file.open("xb") as values:
                values.write(msgspec.yaml.encode(found.values))
        except OSError as error:
            raise UsageError(f"--write-values: {describe(error)}; name a new file") from error
    return found
