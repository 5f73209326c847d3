"""Flags that several commands share. Every flag is also the variable `GPUBUS_<FLAG>`."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from pipeline.manifests import GpushareUnit


def flag(name: str, text: str, *short: str, **settings: Any) -> Any:
    variable = "GPUBUS_" + name.upper().replace("-", "_")
    if "min" in settings:
        settings["callback"] = _a_number
    return typer.Option(f"--{name}", *short, help=text, envvar=variable, **settings)


def _a_number(value: float | None) -> float | None:
    """NaN passes every range check, and as a lease it would never end."""
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("write a finite number")
    return value


class Flags(NamedTuple):
    """In `Annotated`: the parameter stands for the flags of `make`, and gets what that returns.

    A parameter whose type is a dataclass needs none. It stands for the flags of its fields.
    """

    make: Callable[..., object]
    without: Collection[str] = ()


def flags_of(make: Callable[..., object]) -> Iterator[inspect.Parameter]:
    """Its own flags and arguments, and then the flags that its other parameters stand for."""
    parameters = inspect.signature(make).parameters.values()
    for each in parameters:
        if hasattr(each.annotation, "__metadata__") and not _group(each):
            yield each.replace(kind=each.KEYWORD_ONLY)
    for group in filter(None, map(_group, parameters)):
        yield from (each for each in flags_of(group.make) if each.name not in group.without)


def bound(make: Callable[..., Any], values: Mapping[str, object]) -> Callable[[], Any]:
    """`make` with its arguments. `values` are those of `flags_of(make)`, by name."""
    arguments = {}
    for name, each in inspect.signature(make).parameters.items():
        if group := _group(each):
            arguments[name] = bound(group.make, values)()
        elif name in values:
            arguments[name] = values[name]
    return partial(make, **arguments)


def _group(parameter: inspect.Parameter) -> Flags | None:
    if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
        return Flags(parameter.annotation)
    notes = getattr(parameter.annotation, "__metadata__", ())
    return next((note for note in notes if isinstance(note, Flags)), None)


Kubeconfig = Annotated[
    Path | None, flag("kubeconfig", "Without it, the pod's service account is used.")
]
GpushareUnitFlag = Annotated[GpushareUnit, flag("gpushare-unit", "What aliyun.com/gpu-mem counts.")]
StackDir = Annotated[Path, flag("dir", "The local stack's folder.")]
