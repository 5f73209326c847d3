"""How amounts and names are written in tables."""

from collections.abc import Iterable
from datetime import datetime

UNKNOWN = "?"
_UNITS = (("y", 365 * 86400), ("d", 86400), ("h", 3600), ("m", 60))


def printable(text: str) -> str:
    """Escape control characters, since names and reasons come from users."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def total(readings: Iterable[int | None]) -> int | None:
    """Their sum, or None if any is unknown."""
    parts = list(readings)
    return None if None in parts else sum(filter(None, parts))


def figure(value: float | None, unit: str = "", *, form: str = "") -> str:
    return UNKNOWN if value is None else f"{value:{form}}{unit}"


def age(seconds: int) -> str:
    """In one unit, rounded down."""
    whole = (f"{seconds // size}{unit}" for unit, size in _UNITS if seconds >= size)
    return next(whole, f"{seconds}s")


def clock(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}".removesuffix(":00")


def utc_time(moment: datetime) -> str:
    return f"{clock(moment)} UTC"


def short_model(model: str) -> str:
    return model.removeprefix("NVIDIA ")


def ranges(indexes: Iterable[int]) -> str:
    """Such as `0-3,6`."""
    runs: list[list[int]] = []
    for index in sorted(indexes):
        if runs and runs[-1][-1] == index - 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    return ",".join("-".join(map(str, run)) for run in runs)


def place(node: str, gpus: Iterable[int]) -> str:
    return f"{node}:{ranges(gpus)}".removesuffix(":")
