"""Every table also comes as JSON and YAML."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import msgspec
import typer

from gpubus.cli.options import flag

if TYPE_CHECKING:
    from gpubus.render.grid import Page

Output = Annotated[Literal["table", "json", "yaml", "wide"], flag("output", "Format.", "-o")]
TABLES = ("table", "wide")


class Report(NamedTuple):
    """What a command has found: as data, and as a function that draws it for people."""

    data: object
    draw: Callable[["Page"], None]

    def print(self, output: Output) -> None:
        if output in TABLES:
            from gpubus.render.grid import Page, text_console

            page = Page(text_console(), wide=output == "wide")
            self.draw(page)
            page.print()
        else:
            print_data(self.data, output)


def print_data(content: object, output: Output) -> None:
    if output == "json":
        typer.echo(msgspec.json.format(msgspec.json.encode(content)))
    else:
        typer.echo(msgspec.yaml.encode(content), nl=False)
