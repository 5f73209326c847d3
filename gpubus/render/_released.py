"""Rich's tables, for programs that were written against them. Ours are all drawn by `Grid`."""

from collections.abc import Sequence

from rich.table import Column, Table
from rich.text import Text

from gpubus.render.grid import printable


def table_of(*headers: str, right: Sequence[str] = ()) -> Table:
    columns = (
        Column(header, justify="right" if header in right else "left", overflow="fold")
        for header in headers
    )
    return Table(*columns, box=None, pad_edge=False)


def plain(text: str) -> Text:
    return Text(printable(text))
