"""What `--help` adds to Typer's plain layout: sections of commands and of flags, and examples.

Typer has sections only in its Rich layout, which cuts long flags short at 80 columns.
"""

import re
from collections import defaultdict
from typing import Any

from gpubus.cli.examples import EXAMPLES, JOBS

_TYPE = re.compile(r"<(?:list\[)?(\w+)(?: range|\])?>")
"""Such as `<int range>` or `<list[str]>`, which is shown as INT or STR."""
_NO_BREAK = "\N{NON-BREAKING HYPHEN}"


def write_sections(command: Any, ctx: Any, formatter: Any) -> None:
    sections: dict[str, list[tuple[str, str]]] = defaultdict(list)
    commands = getattr(command, "commands", {})
    for job, names in ({"Commands": commands} if ctx.parent else JOBS).items():
        sections[job] = [(name, commands[name].help) for name in names if name in commands]
    sections["Examples"] = [(line, "") for line in _examples(ctx)]
    for each in command.get_params(ctx):
        name, text = each.get_help_record(ctx)
        title = "Arguments" if each.param_type_name == "argument" else "Flags"
        if each.rich_help_panel:
            title = f"{each.rich_help_panel} flags"
        sections[title].append((_TYPE.sub(lambda kind: kind[1].upper(), name), text))
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl([(name, text.replace("-", _NO_BREAK)) for name, text in rows])
    # The formatter would have broken lines within a flag. Now the hyphens can be plain again.
    formatter.buffer = [text.replace(_NO_BREAK, "-") for text in formatter.buffer]


def _examples(ctx: Any) -> list[str]:
    path: list[str] = []
    while ctx.parent:
        path.insert(0, ctx.command.name)
        ctx = ctx.parent
    return [f"{ctx.info_name} {line}" for line in EXAMPLES.get(" ".join(path), ())]
