"""Lists what a tree offers to programs. Run in a checkout of a release, it prints its fixture."""

import ast
import importlib
import inspect
import sys
from pathlib import Path

import typer

PACKAGES = ("pipeline", "agents", "consumers", "gpubus", "benchmarks", "deploy")
_KINDS = inspect.Parameter


def lines(root):
    for package in PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            module = ".".join(path.relative_to(root).with_suffix("").parts)
            module = module.removesuffix(".__init__")
            if not any(part.startswith("_") for part in module.split(".")):
                yield module
                for name in dict.fromkeys(_public(ast.parse(path.read_text()).body)):
                    yield f"{module}:{name}{shape(find(module, name))}"
    yield from flags()


def _public(body, prefix=""):
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = [n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)]
            if prefix and isinstance(node, ast.AnnAssign):
                continue  # A field, which the class's own line has.
        else:
            names = [node.name] if hasattr(node, "name") else []
        for name in names:
            if not name.startswith("_"):
                yield prefix + name
                if isinstance(node, ast.ClassDef):
                    yield from _public(node.body, f"{prefix}{name}.")


def find(module, name):
    found = importlib.import_module(module)
    for part in filter(None, name.split(".")):
        found = getattr(found, part)
    return found


def shape(thing):
    """Its arguments. A named tuple's are in brackets: callers unpack it, so it cannot grow."""
    if not (inspect.isclass(thing) or inspect.isroutine(inspect.unwrap(thing))):
        return ""
    try:
        signature = inspect.signature(thing)
    except ValueError:  # An exception that takes what its built-in parent takes.
        return ""
    if inspect.isclass(thing) and hasattr(thing, "__members__"):
        return ""  # An enum's signature differs between versions of Python.
    text = " ".join(map(_word, signature.parameters.values()))
    return f"[{text}]" if hasattr(thing, "_fields") else f"({text})"


def _word(parameter):
    marks = {_KINDS.VAR_POSITIONAL: "*", _KINDS.VAR_KEYWORD: "**", _KINDS.KEYWORD_ONLY: "."}
    optional = "=" if parameter.default is not _KINDS.empty else ""
    return marks.get(parameter.kind, "") + parameter.name + optional


def accepts(new, old):
    """Whether every call that the old shape took is still taken, with the same meaning."""
    if not old or not new or old[0] == "[":
        return not old or new == old
    before, after = old[1:-1].split(), new[1:-1].split()
    ordered = [word.rstrip("=") for word in before if word[0] not in ".*"]
    if [word.rstrip("=") for word in after[: len(ordered)]] != ordered:
        return False
    was, now = ({word.strip(".="): word for word in words} for words in (before, after))
    required = (name for name, word in now.items() if word[-1] != "=" and word[0] != "*")
    return was.keys() <= now.keys() and all(was.get(name, "=")[-1] != "=" for name in required)


def flags():
    from gpubus.cli.main import app

    def walk(command, path):
        yield path
        for parameter in command.params:
            yield from (f"{path} {word}" for word in parameter.opts if word.startswith("-"))
            if parameter.envvar:
                yield f"{path} ${parameter.envvar}"
        for name, each in getattr(command, "commands", {}).items():
            yield from walk(each, f"{path} {name}")

    return walk(typer.main.get_command(app), "$ gpubus")


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    print(*lines(Path.cwd()), sep="\n")
