"""`gpubus --version` and `gpubus completion`."""

from typing import Annotated, Literal

import typer
from typer.completion import completion_init, get_completion_script  # type: ignore[attr-defined]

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
