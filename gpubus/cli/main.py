"""The `gpubus` command. Exit status: 0, 1 for a failure, 2 for wrong usage."""

import os
import sys
from pathlib import Path

import typer

from gpubus.cli import (
    _emptying,
    accounts,
    cordon,
    doctor,
    explain,
    local,
    node,
    plan,
    queue,
    replay,
    serve,
    top,
    workloads,
)
from pipeline.errors import GpubusError, UsageError

app = typer.Typer(
    help="Share NVIDIA GPUs between Kubernetes pods.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
top_app = typer.Typer(help="Show who holds which card.", no_args_is_help=True)
top_app.command()(top.node)
top_app.command()(top.pod)
top_app.command()(top.job)

app.command()(node.agent)
app.command()(node.mps)
app.command()(serve.serve)
app.command()(local.up)
app.command()(local.fault)
app.command()(replay.replay)
app.command(hidden=True)(local.simulate)
app.command()(cordon.cordon)
app.command()(cordon.uncordon)
app.command()(_emptying.drain)
app.command()(_emptying.defrag)
app.command()(plan.plan)
app.command()(queue.queue)
app.command()(explain.why)
app.command()(explain.history)
app.command()(accounts.report)
app.command()(accounts.idle)
app.command()(workloads.jobs)
app.command()(workloads.serving)
app.command()(doctor.doctor)
app.add_typer(top_app, name="top")


def main() -> None:
    # For a Service named gpubus, Kubernetes gives every pod GPUBUS_PORT=tcp://address.
    for name, value in list(os.environ.items()):
        if name.startswith("GPUBUS_") and name.endswith("_PORT") and value.startswith("tcp://"):
            del os.environ[name]
    name = "kubectl gpubus" if Path(sys.argv[0]).stem == "kubectl-gpubus" else "gpubus"
    try:
        sys.exit(app(prog_name=name, standalone_mode=False))
    except GpubusError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)


def _fail(message: str, status: int) -> None:
    if message:
        from gpubus.render.grid import printable

        print("gpubus:", *map(printable, message.split()), file=sys.stderr)
    sys.exit(status)
