"""`gpubus doctor`."""

import asyncio
from pathlib import Path
from typing import Annotated

from gpubus.cli.options import ClusterConfig, Server, StackDir, flag
from gpubus.cli.output import Output, print_data
from gpubus.stack_file import DEFAULT_DIR, RUN_DIR
from pipeline.errors import GpubusError


def doctor(
    server: Server = None,
    kubeconfig: ClusterConfig = None,
    scheduler_config: Annotated[
        Path | None, flag("scheduler-config", "If the scheduler is not the chart's.")
    ] = None,
    folder: StackDir = DEFAULT_DIR,
    output: Output = "table",
) -> None:
    """Check a live install, and name the cure for each finding."""
    from gpubus.client.discovery import Access
    from gpubus.doctor.evidence import gather
    from gpubus.doctor.report import examine, print_findings

    access = Access(server, kubeconfig, folder)
    config_folder = access.config_file().parent
    if scheduler_config is None and config_folder.name == RUN_DIR:  # The local stack's.
        scheduler_config = config_folder / "gpu-scheduler.yaml"
    findings = examine(asyncio.run(gather(access, scheduler_config)))
    if output == "table":
        print_findings(findings)
    else:
        print_data({"items": findings}, output)
    if problems := sum(finding.level == "problem" for finding in findings):
        raise GpubusError(f"found {problems} problem(s)")
