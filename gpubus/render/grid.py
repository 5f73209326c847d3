"""Lays out tables and sentences as lines of a given width.

Rich's Table takes 1.1 s for 3,000 rows, PrettyTable splits names, and tabulate fits no width.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from gpubus.render.format import printable

_GAP = "  "
_PHRASE = 24
"""A cell as short as this is not wrapped while another could be."""

Cell = str | Sequence[str]
"""One line, or several."""


class Line(NamedTuple):
    text: str = ""
    style: str = ""


class _Row(NamedTuple):
    cells: list[list[str]]
    style: str


class _Remark(NamedTuple):
    text: str
    indent: int
    style: str


class Grid:
    def __init__(self, *headers: str, right: Sequence[str] = (), wide: Sequence[str] = ()) -> None:
        """The `wide` columns follow the others, and only `-o wide` shows them."""
        self.headers = (*headers, *wide)
        self._usual = len(headers)
        self.right = [header in right for header in self.headers]
        self.rows: list[_Row | _Remark] = []

    def add(self, *cells: Cell, style: str = "") -> None:
        lines = ([cell] if isinstance(cell, str) else cell for cell in cells)
        self.rows.append(_Row([list(map(printable, each)) for each in lines], style))

    def remark(self, text: str, *, indent: int = 0, style: str = "") -> None:
        """A row that runs across the columns."""
        self.rows.append(_Remark(printable(text), indent, style))

    def lines(self, width: int, *, fold: bool, wide: bool) -> Iterator[Line]:
        """Without `fold` no name is split or moved, even if the table is then too wide."""
        rows = [_Row([[header] for header in self.headers], "bold"), *self.rows]
        shown = len(self.headers) if wide else self._usual
        table = [row.cells[:shown] for row in rows if isinstance(row, _Row)]
        columns = [{text for cell in cells for text in cell} for cells in zip(*table, strict=True)]
        room = width - len(_GAP) * (len(columns) - 1)
        spilt = set()
        if fold:  # A long name gets a line of its own, where it can still be copied.
            most = max(_PHRASE, room - sum(map(_phrase, columns[1:])))
            spilt = {text for text in columns[0] if cell_len(text) > most}
        widths = self._widths([columns[0] - spilt, *columns[1:]], room, fold)
        for row in rows:
            if isinstance(row, _Remark):
                parts = _wrap(row.text, width - row.indent, fold, "  ")
                yield from (Line(" " * row.indent + part, row.style) for part in parts)
                continue
            first, *rest = row.cells[:shown]
            if not spilt.isdisjoint(first):
                yield from (Line(part, row.style) for t in first for part in _wrap(t, width, fold))
                first = []
            wrapped = [
                [part for text in cell for part in _wrap(text, size, fold)]
                for cell, size in zip((first, *rest), widths, strict=True)
            ]
            for texts in zip_longest(*wrapped, fillvalue=""):
                yield Line(_GAP.join(map(_pad, texts, widths, self.right)).rstrip(), row.style)

    def _widths(self, columns: Sequence[set[str]], room: int, fold: bool) -> list[int]:
        """Narrow the widest: first sentences, then phrases, and last of all words."""
        natural = [max(map(cell_len, texts)) for texts in columns]
        if sum(natural) <= room:
            return natural
        phrases = list(map(_phrase, columns))
        headers = list(map(len, self.headers[: len(columns)]))
        if not fold and sum(phrases) > room:
            return natural
        widths = [min(each, max(room, least)) for each, least in zip(natural, phrases, strict=True)]
        for floors in (phrases, list(map(max, map(_word, columns), headers)), headers):
            while sum(widths) > room:
                loose = [at for at, floor in enumerate(floors) if widths[at] > floor]
                if not loose:
                    break
                widths[max(loose, key=widths.__getitem__)] -= 1
        return widths


def _word(column: set[str]) -> int:
    return max(cell_len(word) for text in column for word in text.split(" "))


def _phrase(column: set[str]) -> int:
    return max(_word(column), min(_PHRASE, max(map(cell_len, column))))


def _wrap(text: str, width: int, fold: bool, indent: str = "") -> list[str]:
    if cell_len(text) <= width:
        return [text]
    width = max(width, len(indent) + 1)
    lines = textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return [part for line in lines for part in chop_cells(line, width)] if fold else lines


def _pad(text: str, width: int, right: bool) -> str:
    space = " " * (width - cell_len(text))
    return space + text if right else text + space


class Page:
    """What a command prints."""

    def __init__(self, console: Console, *, wide: bool = False) -> None:
        self._console = console
        self._wide = wide
        self._width, self._fold = console.width, console.is_terminal
        self.lines: list[Line] = []

    def gap(self) -> None:
        if self.lines and self.lines[-1].text:
            self.lines.append(Line())

    def say(self, text: str, style: str = "", *, indent: int = 0) -> None:
        """`indent` is for the lines after the first."""
        parts = _wrap(printable(text), self._width, self._fold, " " * indent)
        self.lines += [Line(part, style) for part in parts]

    def facts(self, pairs: Iterable[tuple[str, str]]) -> None:
        for label, text in pairs:
            self.say(f"{label + ':':<11}{text}", indent=11)

    def table(self, grid: Grid, *, spaced: bool = True) -> None:
        """An empty one is left out."""
        if grid.rows:
            if spaced:
                self.gap()
            self.lines += grid.lines(self._width, fold=self._fold, wide=self._wide)
            if spaced:
                self.gap()

    def text(self) -> list[Line]:
        return self.lines[:-1] if self.lines and not self.lines[-1].text else self.lines

    def print(self) -> None:
        self._console.print(segments(self.text()), crop=False, end="")


def text_console() -> Console:
    """Names and reasons come from users, so nothing is read as markup."""
    return Console(markup=False, emoji=False, highlight=False)


def segments(lines: Iterable[Line]) -> Segments:
    styled = (Segment(line.text, Style.parse(line.style) if line.style else None) for line in lines)
    return Segments(styled, new_lines=True)
