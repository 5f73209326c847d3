"""Every command, flag and variable that the manual or a release's `-h` shows is still there."""

import re
from pathlib import Path

import typer.main

from gpubus.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ABOUT_BENCHMARKS = ("benchmarks.md", "chaos.md", "contributing.md", "judge.md")
OF_OTHER_PROGRAMS = {"--api-versions", "--kube-version", "--memory-unit", "--reuse-values", "--set"}
OF_OTHER_PROGRAMS |= {"--allowed-scheduler-names", "--gpu-total"}
MESSAGES = {"gpubus has", "gpubus is"}
FLAG = r"(?<![\w-])--?[A-Za-z][\w-]*"


def flags(command, path):
    yield path
    yield from (f"{path} -h", f"{path} --help")
    for parameter in command.params:
        words = (*parameter.opts, *parameter.secondary_opts)
        yield from (f"{path} {word}" for word in words if word.startswith("-"))
        if parameter.envvar:
            yield f"{path} ${parameter.envvar}"
    for name, each in getattr(command, "commands", {}).items():
        yield from flags(each, f"{path} {name}")


OFFERED = set(flags(typer.main.get_command(app), "gpubus"))


def code_in(page):
    """The lines of its code blocks, and what it has in backticks."""
    parts = page.read_text().replace("\\\n", " ").split("```")
    for block in parts[1::2]:
        yield from block.splitlines()[1:]
    for prose in parts[::2]:
        yield from (" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose))


def test_what_was_released_is_still_offered():
    released = (ROOT / "tests/fixtures/flags.txt").read_text().splitlines()
    assert [line for line in released if line not in OFFERED] == []


def test_the_manuals_commands_exist_with_their_flags():
    shown = set()
    for code in (code for page in PAGES for code in code_in(page)):
        pattern = (
            r"(?:\$ )?(?:\S*/)?(gpubus (?:top (?:node|pod|job)|accounts [a-z-]+|[a-z]+))\b([^|#&]*)"
        )
        if line := re.match(pattern, code):
            shown |= {line[1], *(f"{line[1]} {flag}" for flag in re.findall(FLAG, line[2]))}
    assert len(shown) > 50
    assert shown - OFFERED - MESSAGES == set()


def test_the_flags_that_the_manual_names_by_themselves_exist():
    pages = (page for page in PAGES if page.name not in ABOUT_BENCHMARKS)
    named = {flag[0] for page in pages for code in code_in(page) if (flag := re.match(FLAG, code))}
    assert len(named) > 50
    assert named - {line.split()[-1] for line in OFFERED} - OF_OTHER_PROGRAMS == set()
