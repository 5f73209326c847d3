"""`gpubus ui`."""

import asyncio
import tempfile
import threading
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from gpubus.cli.options import flag
from gpubus.cli.running import run_until_signal, tune_collector
from gpubus.cli.viewing import AccessFlags, TimeZone
from gpubus.console.app import serving
from pipeline.zones import read_zone


def ui(
    access: AccessFlags,
    port: Annotated[int, flag("port", "On loopback. By default a free one.", min=0, max=65535)] = 0,
    no_open: Annotated[bool, flag("no-open", "Only print the address.")] = False,
    timezone: TimeZone = "UTC",
) -> None:
    """Open a live console in your browser: the cards, teams, queue, jobs and use."""
    zone = read_zone(timezone)

    async def run() -> None:
        await access.server()  # Says at once if there is no cluster, or no gpubus in it.
        async with serving(access, zone, port, eager=True) as address:
            typer.echo(f"The console is at {address}")
            typer.echo("Whoever has that address sees what you may see. Ctrl-C stops it.", err=True)
            with tempfile.TemporaryDirectory(prefix="gpubus-ui-") as folder:
                if not no_open:
                    _open(address, Path(folder, "console.html"))
                await asyncio.Event().wait()

    tune_collector()
    run_until_signal(run, "warning")


def _open(address: str, file: Path) -> None:
    """Through a private file, because every user of a machine can read a process's arguments."""
    file.write_text(f'<meta http-equiv="refresh" content="0; url={address}">')
    threading.Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()
