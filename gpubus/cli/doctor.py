"""`gpubus doctor`."""

from pathlib import Path
from typing import Annotated

import msgspec

from gpubus.cli.options import flag
from gpubus.cli.output import Output, Report
from gpubus.cli.viewing import AccessFlags
from gpubus.doctor import report
from gpubus.doctor.evidence import gather
from gpubus.doctor.preflight import preflight as look_ahead
from gpubus.doctor.smoke import smoke as try_a_pod
from gpubus.stack_file import RUN_DIR
from pipeline.errors import GpubusError, UsageError, describe


async def doctor(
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
    if preflight and smoke:
        raise UsageError("--preflight is for before an install, and --smoke for after; give one")
    if write_values and not preflight:
        raise UsageError("--write-values saves what --preflight finds; add that flag")
    if node and not smoke:
        raise UsageError("--node says where --smoke runs its pod; add that flag")
    if preflight:
        found = await look_ahead(access)
        if write_values:
            _save(write_values, found.values)
        findings = found.items
        Report(found, lambda page: report.draw_preflight(page, found)).print(output)
    else:
        if smoke:
            findings = [await try_a_pod(access, node)]
        else:
            folder = access.config_file().parent
            if scheduler_config is None and folder.name == RUN_DIR:  # The local stack's.
                scheduler_config = folder / "gpu-scheduler.yaml"
            findings = report.examine(await gather(access, scheduler_config))
        Report({"items": findings}, lambda page: report.draw_findings(page, findings)).print(output)
    if problems := sum(finding.level == "problem" for finding in findings):
        raise GpubusError(f"found {problems} problem(s)")


def _save(path: Path, values: object) -> None:
    try:
        with path.open("xb") as file:
            file.write(msgspec.yaml.encode(values))
    except OSError as error:
        raise UsageError(f"--write-values: {describe(error)}; name a new file") from error
