"""The text of `--help`. It is laid out as kubectl's is, and no word in it is ever split."""

import re
import shutil
import textwrap
from collections import defaultdict
from typing import Any

from gpubus.cli.examples import EXAMPLES, JOBS

_WIDEST = 100
_TYPES = {
    "str": "TEXT",
    "list[str]": "TEXT",
    "path": "PATH",
    "list[Path]": "PATH",
    "int": "N",
    "int range": "N",
    "float": "N",
    "float range": "N",
}


def group_help(group: Any, ctx: Any) -> str:
    shown = {name: each for name, each in group.commands.items() if not each.hidden}
    jobs = JOBS if ctx.parent is None else {"Commands": dict.fromkeys(shown, ())}
    column = max(map(len, shown)) + 4
    sections = [
        _section(job, [_wrap(shown[n].help, f"  {n}".ljust(column)) for n in names if n in shown])
        for job, names in jobs.items()
    ]
    return _page(
        _wrap(group.help),
        *sections,
        _examples(ctx),
        *_parameters(group, ctx),
        f"Usage: {ctx.command_path} COMMAND [flags]",
        f"For a command's flags and examples, run: {ctx.command_path} COMMAND -h",
    )


def command_help(command: Any, ctx: Any) -> str:
    arguments = [
        each.name.upper() if each.required else f"[{each.name.upper()}]"
        for each in command.params
        if each.param_type_name == "argument"
    ]
    usage = " ".join(["Usage:", ctx.command_path, *arguments, "[flags]"])
    return _page(_wrap(command.help), _examples(ctx), *_parameters(command, ctx), usage)


def _examples(ctx: Any) -> str:
    path: list[str] = []
    while ctx.parent:
        path.insert(0, ctx.command.name)
        ctx = ctx.parent
    lines = EXAMPLES.get(" ".join(path), ())
    return _section("Examples", [f"  {ctx.info_name} {line}" for line in lines])


def _parameters(command: Any, ctx: Any) -> list[str]:
    panels: dict[str, list[str]] = defaultdict(list)
    for each in command.get_params(ctx):
        if (record := each.get_help_record(ctx)) is None:
            continue
        written, text = record
        kind = re.search(r"<(.*)>", written)
        value = _TYPES.get(kind[1], kind[1]) if kind else each.metavar or ""
        if each.param_type_name == "argument":
            panel, name = "Arguments", each.name.upper()
            value = f"({value})" if "|" in value else ""
        else:
            panel = f"{each.rich_help_panel} flags" if each.rich_help_panel else "Flags"
            name = ", ".join(sorted([*each.opts, *each.secondary_opts], key=len))
        panels[panel] += [f"  {name} {value}".rstrip(), _wrap(text, " " * 6)]
    return [_section(title, lines) for title, lines in panels.items()]


def _wrap(text: str, start: str = "") -> str:
    return textwrap.fill(
        " ".join(text.split()),
        min(shutil.get_terminal_size().columns, _WIDEST),
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _section(title: str, lines: list[str]) -> str:
    return "\n".join([f"{title}:", *lines]) if lines else ""


def _page(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
