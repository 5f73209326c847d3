"""`gpubus accounts export`, `import` and `accept-loss`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from consumers.accounting.report import moment
from consumers.accounting.spans import Span
from consumers.api.backup import LostSpans
from gpubus.cli.viewing import AccessFlags
from gpubus.client import backup
from gpubus.render.report import utc_span


async def export(
    access: AccessFlags,
    file: Annotated[Path, typer.Argument(help="The backup to write, such as accounts.gz.")],
) -> None:
    """Write all of the accounts to a file."""
    contents = await backup.export(await access.server(), file)
    typer.echo(f"Exported {contents.trailer.records:,} record(s){_extent(contents.extents)}.")
    if skipped := contents.trailer.malformed:
        typer.echo(f"gpubus: left out {skipped} record(s) that are no accounts", err=True)


async def import_(
    access: AccessFlags,
    file: Annotated[Path, typer.Argument(help="A backup that `accounts export` wrote.")],
) -> None:
    """Restore the time that the accounts lack from a backup. Importing twice changes nothing."""
    with backup.opened(file) as (source, contents):
        gained, lost = await backup.restore(await access.server(to_write=True), source, contents)
    nothing = "Nothing to import: the accounts already cover all of the backup's time."
    typer.echo(f"Imported the accounts{_extent(gained)}." if gained else nothing)
    for each in lost:
        typer.echo(f"gpubus: still lost {utc_span(each.since, each.until)}", err=True)


async def accept_loss(access: AccessFlags) -> None:
    """Stop doctor from reporting the records that were lost. The report still names their time."""
    client = await access.server(to_write=True)
    lost = await client.fetch("/v1/accounts/accept-loss", LostSpans, {})
    spans = [utc_span(each.since, each.until) for each in lost.items]
    typer.echo(f"Accepted the loss {' and '.join(spans)}." if spans else "Nothing is lost.")


def _extent(spans: Sequence[Span]) -> str:
    if not spans:
        return ""
    since, until = min(each.since for each in spans), max(each.until for each in spans)
    return f" {utc_span(moment(since), moment(until))}"
