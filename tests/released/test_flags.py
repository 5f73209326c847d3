"""Every command, flag and variable of a release is still there."""

from pathlib import Path

import typer.main

from gpubus.cli.main import app

RELEASED = Path(__file__).parents[1] / "fixtures/flags.txt"


def flags(command, path):
    yield path
    for parameter in command.params:
        yield from (f"{path} {word}" for word in parameter.opts if word.startswith("-"))
        if parameter.envvar:
            yield f"{path} ${parameter.envvar}"
    for name, each in getattr(command, "commands", {}).items():
        yield from flags(each, f"{path} {name}")


def test_what_was_released_is_still_offered():
    offered = set(flags(typer.main.get_command(app), "gpubus"))
    assert [line for line in RELEASED.read_text().splitlines() if line not in offered] == []
