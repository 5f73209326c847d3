"""Which card models a name that a user wrote stands for, in a price list or in a team's budget."""

import re
from collections.abc import Iterable
from functools import lru_cache

Words = frozenset[str]
"""Empty for `*`, which fits every model."""

_BRANDS = frozenset({"nvidia", "tesla"})


@lru_cache(maxsize=4096)
def words(model: str) -> Words:
    """Whole words, so that A10 is no A100. A size such as `80 GB` or `80G` is the word 80gb."""
    name = re.sub(r"\b(\d+)\s*g(?:i?b)?\b", r"\1gb", model.lower())
    return frozenset(re.findall(r"[^\W_]+", name)) - _BRANDS


def closest(names: Iterable[Words], model: str) -> list[Words]:
    """The most specific of the names whose words are all in the model's."""
    fitting = [name for name in names if name <= words(model)]
    return [name for name in fitting if not any(name < other for other in fitting)]
