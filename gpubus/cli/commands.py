"""The tree of commands, which take flags and plurals as kubectl does.

A command's module is imported only when the command is used, so none pays for another's imports.
"""

import ast
import importlib
import keyword
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from gpubus.cli.examples import EXAMPLES
from gpubus.cli.help import write_sections

_MODULES = {
    "free": ("free",),
    "top_node": ("top node",),
    "top_pods": ("top pod", "top job"),
    "workloads": ("jobs", "serving"),
    "ui": ("ui",),
    "why": ("why",),
    "queue": ("queue",),
    "quota": ("quota",),
    "plan": ("plan",),
    "history": ("history",),
    "accounts": ("report", "idle"),
    "doctor": ("doctor",),
    "backup": ("accounts export", "accounts import", "accounts accept-loss"),
    "cordon": ("cordon", "uncordon"),
    "drain": ("drain",),
    "emptying": ("defrag",),
    "local": ("up", "fault", "simulate"),
    "replay": ("replay",),
    "serve": ("serve",),
    "node": ("agent", "mps"),
    "broker": ("broker-operator",),
    "main": ("completion",),
}
"""Each command is the function of its name in one of this package's modules."""
_GROUPS = {
    "top": "Show who holds which card.",
    "accounts": "Back up the accounts, and restore them.",
}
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


class Deferred:
    """Stands for a command, which it loads when anything but its name or summary is needed."""

    def __init__(self, module: str, path: str) -> None:
        self.name = path.split()[-1]
        self.hidden = path not in EXAMPLES
        self._module = module
        self._function = self.name.replace("-", "_") + "_" * keyword.iskeyword(self.name)

    @property
    def help(self) -> str:
        """The function's docstring. It is read from the source, so that a list imports nothing."""
        tree: Any = ast.parse(Path(__file__).with_stem(self._module).read_bytes())
        [function] = (each for each in tree.body if getattr(each, "name", "") == self._function)
        return ast.get_docstring(function) or ""

    def get_short_help_str(self, limit: int = 45) -> str:
        return TyperCommand(self.name, help=self.help).get_short_help_str(limit)

    @cached_property
    def loaded(self) -> Any:
        from gpubus.cli.runner import with_flags

        module = importlib.import_module(f"gpubus.cli.{self._module}")
        app = typer.Typer(rich_markup_mode=None, add_completion=False)
        app.command(self.name, cls=Command)(with_flags(getattr(module, self._function)))
        return typer.main.get_command(app)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loaded, name)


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
        named = list(filter(None, (self.get_command(ctx, word) for word in args)))
        at = 0
        while at < len(args) and args[at].startswith("-") and args[at] not in own:
            has_value = "=" in args[at] or (len(args[at]) > 2 and args[at][1] != "-")
            at += 1 if has_value or args[at] in _switches(named or [self]) else 2
        if at < len(args):
            args = [args[at], *args[:at], *args[at + 1 :]] if args[at] not in own else [args[at]]
        return super().parse_args(ctx, args)


def _switches(commands: Iterable[Any]) -> Iterator[str]:
    """The flags that take no value."""
    for each in commands:
        for option in each.params:
            if getattr(option, "is_flag", False):
                yield from option.opts
        yield from _switches(getattr(each, "commands", {}).values())


class Root(Group):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        groups = {n: Group(name=n, help=text, rich_markup_mode=None) for n, text in _GROUPS.items()}
        self.commands.update(groups)
        for module, paths in _MODULES.items():
            for path in paths:
                command: Any = Deferred(module, path)
                groups.get(path.split()[0], self).add_command(command)
