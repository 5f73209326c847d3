"""Kubernetes quantities such as `8k`, `16Gi` and `500m`, and durations such as `1h30m`."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

MIB = 2**20

_SCALES: dict[str, Fraction] = (
    {"n": Fraction(1, 10**9), "u": Fraction(1, 10**6), "m": Fraction(1, 1000), "": Fraction(1)}
    | {suffix: Fraction(1000**power) for power, suffix in enumerate("kMGTPE", 1)}
    | {f"{suffix}i": Fraction(1024**power) for power, suffix in enumerate("KMGTPE", 1)}
)
_FORM = re.compile(
    r"([+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}))(?:([eE][+-]?\d{1,2})|([A-Za-z]{0,2}))", re.ASCII
)
_UNITS_S = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(ms|[smhd]) ?"


class Quantity(NamedTuple):
    value: Fraction
    suffix: str
    """Kept because it tells a count of units from a size in bytes."""


@lru_cache(maxsize=4096)
def parse_quantity(text: str | int | float) -> Quantity:
    """Raises ValueError for anything that the API server would not accept."""
    match = _FORM.fullmatch(str(text))
    if not match or (suffix := match[3] or "") not in _SCALES:
        raise ValueError(f"{str(text)[:40]!r} is not a quantity")
    return Quantity(Fraction(match[1] + (match[2] or "")) * _SCALES[suffix], suffix)


def is_zero(text: str | float) -> bool:
    try:
        return parse_quantity(text).value == 0
    except ValueError:
        return False


def parse_duration(text: str) -> float | None:
    """In seconds, or None if it is no duration. `1M` is none, as it may mean a month."""
    if not re.fullmatch(f"0|(?:{_PART}){{1,4}}", text.strip()):
        return None
    return sum(float(count) * _UNITS_S[unit] for count, unit in re.findall(_PART, text))
