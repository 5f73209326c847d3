"""Every table also comes as JSON and YAML."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import msgspec
import typer
from rich.console import Console

from gpubus.cli.options import flag
from gpubus.render.grid import Page, text_console

Output = Annotated[Literal["table", "json", "yaml", "wide"], flag("output", "Format.", "-o")]
TABLES = ("table", "wide")


class Report(NamedTuple):
    """What a command has found: as data, and as a function that draws it for people."""

    data: object
    draw: Callable[[Page], None]

    def page(self, output: Output, console: Console) -> Page:
        page = Page(console, wide=output == "wide")
        self.draw(page)
        return page

    def print(self, output: Output) -> None:
        if output in TABLES:
            self.page(output, text_console()).print()
        elif output == "json":
            typer.echo(msgspec.json.format(msgspec.json.encode(self.data)))
        else:
            from gpubus.render.yaml_text import yaml_text

            typer.echo(yaml_text(self.data).encode(), nl=False)
