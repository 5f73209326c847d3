"""CSV tables as spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpubus.inputs.unread import refuse_mistakes, say_unused
from pipeline.errors import UsageError

_DELIMITERS = ",;\t"
_HEADER_WITHIN = 20
_MAX_LINES, _LONGEST_LINE = 2_000_000, 100_000
_LONG_LINE = re.compile(rf"(?<![^\r\n])[^\r\n]{{{_LONGEST_LINE + 1}}}")
_GROUPING = re.compile(r"(?<=\d)[\s'](?=\d{3}(?!\d))")


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, str]

    def text(self, column: str) -> str:
        if not self.cells.get(column):
            raise UsageError(f"{self.where}: {column} is empty; fill it in or delete the row")
        return self.cells[column]

    def whole(self, column: str) -> int:
        text = _GROUPING.sub("", self.text(column))
        # "64.000" is sixty-four thousand in half of the world, so only one or two zeros pass.
        if match := re.fullmatch(r"\+?(\d{1,15})(?:[.,]00?)?", text, re.ASCII):
            return int(match[1])
        # A spreadsheet's 2.62E+05 has lost digits, so an exponent passes only if all are there.
        if match := re.fullmatch(r"(\d)[.,](\d{1,14})[eE]\+?(\d\d?)", text, re.ASCII):
            digits, length = match[1] + match[2], int(match[3]) + 1
            if len(digits) >= length and not digits[length:].strip("0"):
                return int(digits[:length])
        raise UsageError(
            f"{self.where}: {column} is {self.cells[column][:40]!r}; "
            "write a whole number in plain digits, with no separators or unit"
        )


def read_rows(
    path: Path, text: str, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Row]:
    """The rows under the header that names the required columns. Blank rows are passed over."""
    if max(text.count("\n"), text.count("\r")) > _MAX_LINES + _HEADER_WITHIN:
        raise UsageError(f"{path} has over {_MAX_LINES:,} lines; trim it")
    if _LONG_LINE.search(text):
        raise UsageError(
            f"{path} has a line of over {_LONGEST_LINE:,} characters; "
            "give each row a line, and delete the columns that are not needed"
        )
    try:
        delimiter, header_line, columns = _find_header(path, text, required)
        named, known = {name: at for at, name in enumerate(columns) if name}, (*required, *optional)
        refuse_mistakes(f"{path} line {header_line}", named, known)
        unnamed: dict[int, None] = {}
        if line := _open_quote(text, delimiter):
            raise UsageError(f"{path} line {line}: a cell runs on into later rows; close its quote")
        reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if reader.line_num <= header_line or not any(cells) or _names(cells) == columns:
                continue
            where = f"{path} line {reader.line_num}"
            if any(cells[len(columns) :]):
                raise UsageError(
                    f"{where} has more cells than the header; "
                    f"put a cell that contains {delimiter!r} in double quotes"
                )
            if len(named) < len(columns):
                unnamed |= {at: None for at, cell in enumerate(cells) if cell and not columns[at]}
            yield Row(where, {n: cells[at] if at < len(cells) else "" for n, at in named.items()})
        unused = [name for name in named if name not in known]
        say_unused(path, "columns", [*unused, *(f"column {at + 1} (no name)" for at in unnamed)])
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV table ({error}); check its quotes") from error


def _open_quote(text: str, delimiter: str) -> int | None:
    """The line on which an unclosed quote begins. A flaw within one line is ignored."""
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    while '"' in text:
        first = reader.line_num + 1
        try:
            for _ in reader:
                first = reader.line_num + 1
            break
        except csv.Error:
            if reader.line_num > first:
                return first
    return None


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the line and the columns. csv.Sniffer fails on a title above the header."""
    nearest: list[str] = list(required)
    for number, line in zip(range(1, _HEADER_WITHIN + 1), _lines(text), strict=False):
        for delimiter in _DELIMITERS:
            columns = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            missing = [column for column in required if column not in columns]
            if not missing:
                counts = Counter(filter(None, columns))
                if twice := [name for name, count in counts.items() if count > 1]:
                    raise UsageError(f"{path} has two columns named {twice[0][:80]}; keep one")
                return delimiter, number, columns
            nearest = min(nearest, missing, key=len)
    raise UsageError(
        f"{path} has no column {', '.join(nearest)}; its header must name {', '.join(required)}"
    )


def _lines(text: str) -> io.StringIO:
    return io.StringIO(text, newline=None)


def _names(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
