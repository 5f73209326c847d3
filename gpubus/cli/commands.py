"""The classes of commands and groups, which take flags and plurals as kubectl does."""

import asyncio
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from gpubus.cli.help import write_sections
from gpubus.cli.options import bound, flags_of
from gpubus.cli.running import run_until_signal

_SPELLINGS = {
    "node": ("nodes", "no"),
    "pod": ("pods", "po"),
    "job": ("jobs",),
    "jobs": ("job",),
    "queue": ("queues",),
    "quota": ("quotas",),
    "serving": ("servings",),
}


class Command(TyperCommand):
    format_options = write_sections

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """kubectl reads `-o=json` as `-o json`."""
        split = (word.split("=", 1) if re.match(r"-[a-zA-Z]=", word) else [word] for word in args)
        return super().parse_args(ctx, [word for words in split for word in words])


class Group(TyperGroup):
    format_options = write_sections

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        meant = (name for name in self.commands if cmd_name in (name, *_SPELLINGS.get(name, ())))
        return self.commands.get(next(meant, ""))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Flags that come before a command's name are that command's."""
        if not args and not ctx.resilient_parsing:
            args = ["--help"]
        own = {name for option in self.get_params(ctx) for name in option.opts}
        switches = set(_switches(self))
        at = 0
        while at < len(args) and args[at].startswith("-") and args[at] not in own:
            has_value = "=" in args[at] or (len(args[at]) > 2 and args[at][1] != "-")
            at += 1 if has_value or args[at] in switches else 2
        if at < len(args):
            args = [args[at], *args[:at], *args[at + 1 :]] if args[at] not in own else [args[at]]
        return super().parse_args(ctx, args)


def _switches(command: Any) -> Iterator[str]:
    """The flags that take no value."""
    for option in command.params:
        if getattr(option, "is_flag", False):
            yield from option.opts
    for each in getattr(command, "commands", {}).values():
        yield from _switches(each)


def add(
    group: typer.Typer, command: Callable[..., Any], name: str | None = None, hidden: bool = False
) -> None:
    """Add the command with all of its flags.

    It may be a coroutine. A Report that it returns is printed, and read again under --watch.
    """
    parameters = {each.name: each for each in flags_of(command)}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        call = bound(command, values)
        if values.get("watch"):
            from gpubus.cli.watching import watch
            from gpubus.render.grid import text_console

            output, every_s = values["output"], values["interval_s"]
            run_until_signal(lambda: watch(call, output, every_s, text_console()), "warning")
        elif report := asyncio.run(call()) if inspect.iscoroutinefunction(command) else call():
            report.print(values["output"])

    run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    group.command(name, cls=Command, hidden=hidden)(run)
