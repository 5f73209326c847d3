"""`--watch`: prints what a command reads again whenever it changes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime
from typing import Any

import msgspec
import typer
from rich.console import Console
from rich.live import Live

from gpubus.cli.output import TABLES, Output, Report
from gpubus.cli.running import run_until_signal
from gpubus.render.format import printable
from gpubus.render.grid import Line, Page, segments, text_console
from pipeline.errors import GpubusError

_AGES = ("age", "duration")

Read = Callable[[], Awaitable[Report]]


def watch_until_signal(read: Read, output: Output, every_s: float) -> None:
    run_until_signal(lambda: watch(read, output, every_s, text_console()), "warning")


async def watch(read: Read, output: Output, every_s: float, console: Console) -> None:
    """Until cancelled. Only a failure of the first read ends it; later ones are shown."""
    reports = _reports(await read(), read, every_s)
    if output in TABLES and console.is_terminal and not console.is_dumb_terminal:
        await _redraw(reports, output, every_s, console)
    else:
        await _append(reports, output, console)


async def _reports(first: Report, read: Read, every_s: float) -> AsyncIterator[Report | str]:
    yield first
    while True:
        await asyncio.sleep(every_s)
        try:
            yield await read()
        except GpubusError as error:
            yield printable(f"gpubus: {error}")


async def _redraw(
    reports: AsyncIterator[Report | str], output: Output, every_s: float, console: Console
) -> None:
    with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
        async for report in reports:
            if isinstance(report, str):  # In place of the table, which would pass for the present.
                page = Page(console)
                page.say(report, "red")
            else:
                page = report.page(output, console)
            lines, room = page.text(), max(1, console.height - 3)
            hidden = f" {len(lines) - room} more line(s) do not fit." if len(lines) > room else ""
            foot = f"{datetime.now():%H:%M:%S}, every {every_s:g} s. Ctrl-C stops.{hidden}"
            live.update(segments([*lines[:room], Line(), Line(foot, "dim")]), refresh=True)


async def _append(reports: AsyncIterator[Report | str], output: Output, console: Console) -> None:
    last: object = None
    last_lines: list[Line] = []
    async for report in reports:
        state = (
            report if isinstance(report, str) else _without_ages(msgspec.to_builtins(report.data))
        )
        if state == last:
            continue
        last = state
        if isinstance(report, str):
            typer.echo(report, err=True)
            last_lines = []
        elif output == "json":
            typer.echo(msgspec.json.encode(report.data))
        elif output == "yaml":
            typer.echo("---")
            report.print(output)
        elif (page := report.page(output, console)).text() != last_lines:
            last_lines = page.text()
            page.print()
            console.print()


def _without_ages(content: Any) -> Any:
    """The content without its ages and durations, whose growth is no change."""
    if isinstance(content, dict):
        return {key: _without_ages(value) for key, value in content.items() if key not in _AGES}
    return list(map(_without_ages, content)) if isinstance(content, list | tuple) else content
