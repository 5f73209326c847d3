"""What a command would print, as paragraphs and tables for a template. So both have one wording."""

from collections.abc import Callable
from typing import NamedTuple

from gpubus.render.grid import Grid, Page, text_console


class Paragraph(NamedTuple):
    text: str
    style: str


class _Sheet(Page):
    def __init__(self) -> None:
        super().__init__(text_console())
        self.blocks: list[Paragraph | Grid] = []

    def say(self, text: str, style: str = "", *, indent: int = 0) -> None:
        self.blocks.append(Paragraph(text, style))

    def table(self, grid: Grid, *, spaced: bool = True) -> None:
        if grid.rows:
            self.blocks.append(grid)


def blocks(draw: Callable[[Page], None]) -> list[Paragraph | Grid]:
    draw(sheet := _Sheet())
    return sheet.blocks
