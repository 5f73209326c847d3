"""The `gpubus` command. Exit status: 0, 1 for a failure, 2 for wrong usage."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer.completion import completion_init, get_completion_script  # type: ignore[attr-defined]

from gpubus.cli.commands import Root
from gpubus.render.format import printable
from pipeline.errors import GpubusError, UsageError

_VARIABLE = "_GPUBUS_COMPLETE"

completion_init()  # Typer answers a shell only after this, which its own flags would have called.


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"gpubus {version('gpubus')}")
        raise typer.Exit


def root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Share NVIDIA GPUs between Kubernetes pods."""


def completion(
    shell: Annotated[
        Literal["bash", "zsh", "fish", "powershell"], typer.Argument(help="Your shell.")
    ],
) -> None:
    """Print the script with which a shell completes commands and flags."""
    typer.echo(get_completion_script(prog_name="gpubus", complete_var=_VARIABLE, shell=shell))


app = typer.Typer(
    cls=Root,
    callback=root,
    epilog="For a command's flags and examples, add -h after its name.",
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def main() -> None:
    # For a Service named gpubus, Kubernetes gives every pod GPUBUS_PORT=tcp://address.
    for name, value in list(os.environ.items()):
        if name.startswith("GPUBUS_") and name.endswith("_PORT") and value.startswith("tcp://"):
            del os.environ[name]
    if isinstance(sys.stdout, io.TextIOWrapper):  # A person's name may not suit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    name = "kubectl gpubus" if Path(sys.argv[0]).stem == "kubectl-gpubus" else "gpubus"
    try:
        sys.exit(app(prog_name=name, standalone_mode=False))
    except GpubusError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)


def _fail(message: str, status: int) -> None:
    if message:
        print("gpubus:", *map(printable, message.split()), file=sys.stderr)
    sys.exit(status)
