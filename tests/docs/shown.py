"""Finds the commands that the manual shows."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: page.read_text()
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md")))
}
_CODE = re.compile(r"^ *```(\w*)\n(.*?)^ *```|`([^`]+)`", re.MULTILINE | re.DOTALL)
_PROGRAM = re.compile(
    r"(gpubus|kubectl|helm|make|docker|python3?|pipx?|uv|curl|kcat|source|ssh|sh|arena"
    r"|nvidia-smi|nvidia-ctk) "
)
_NAME_ALONE = re.compile(
    r"gpubus (top (node|pod|job)|accounts [a-z-]+|[a-z]+)( -o json| --?[A-Za-z-]+)?"
    r"|(kubectl|helm) [a-z-]+|kubectl describe pod|gpubus (is|has) .*"
)
"""Prose names a command or its flag so, as in "`gpubus plan -f` reads…", or quotes a message."""
BLANKS = {"NODE": "t4", "POD": "notebook", "TEAM": "speech", "N": "0", "COMMAND": "why"}
"""What a reader puts in place of the words in capitals."""


@dataclass(frozen=True)
class Shown:
    line: str
    output: tuple[str, ...] = ()


def commands(page):
    """Each line of a `sh` block, each that follows a `$`, and each in prose, in the page's order."""
    for language, block, span in _CODE.findall(PAGES[page]):
        if span:
            if _PROGRAM.match(line := " ".join(span.split())) and not _NAME_ALONE.fullmatch(line):
                yield Shown(line)
        elif language == "sh":
            yield from (Shown(_plain(line)) for line in _joined(block).splitlines() if _plain(line))
        else:
            before, *steps = re.split(r"(?m)^\$ ", _joined(block))
            assert not _PROGRAM.match(before), f"{page}: mark this block as sh: {before}"
            for line, *output in map(str.splitlines, steps):
                yield Shown(_plain(line), tuple(filter(str.strip, output)))


def blocks(page, language):
    return [block for marked, block, _ in _CODE.findall(PAGES[page]) if marked == language]


def _joined(block):
    return re.sub(r"\s*\\\n\s*|\n +(?=\| )", " ", block)


def _plain(line):
    return re.sub(r"(^|\s+)# .*", "", line).strip()
