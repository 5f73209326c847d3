"""YAML as libyaml's events, under limits that hold before any value is built.

Deep nesting would crash libyaml's loader, and aliases let a small file stand for gigabytes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import yaml

MAX_DOCUMENTS = 50_000
_MAX_DEPTH = 100
_MAX_VALUES = 2_000_000
_MAX_CHARACTERS = 32_000_000


class _Size(NamedTuple):
    values: int
    characters: int
    depth: int = 0


_ENDLESS = _Size(_MAX_VALUES, 0)
"""The size of an anchor that is still open, since an alias of it makes a loop."""


class LimitError(yaml.YAMLError):
    """The text may be sound YAML, but there is too much of it."""


def events(text: str) -> Iterator[tuple[int, yaml.Event]]:
    """Each event, with how many collections are around it. Raises YAMLError."""
    anchors: dict[str | None, _Size] = {}
    around: list[tuple[str | None, _Size]] = []
    deepest = [0]  # The greatest depth so far, in the document and in each open collection.
    values = characters = documents = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        depth = reach = len(around)
        if isinstance(event, yaml.ScalarEvent):
            values, characters = values + 1, characters + len(event.value)
            if event.anchor:
                anchors[event.anchor] = _Size(1, len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            size = anchors.get(event.anchor, _Size(1, 0))
            values, characters = values + size.values, characters + size.characters
            reach += size.depth
        elif isinstance(event, yaml.CollectionStartEvent):
            around.append((event.anchor, _Size(values, characters)))
            anchors[event.anchor] = _ENDLESS
            values, reach = values + 1, reach + 1
            deepest.append(reach)
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth, reach = around.pop(), depth - 1, deepest.pop()
            if anchor and anchors[anchor] is _ENDLESS:  # Unless an inner anchor took its name.
                inside = values - before.values, characters - before.characters
                anchors[anchor] = _Size(*inside, reach - depth)
        elif isinstance(event, yaml.DocumentStartEvent):
            documents += 1
        if reach > deepest[-1]:
            deepest[-1] = reach
        if reach > _MAX_DEPTH:
            raise LimitError(f"it is nested over {_MAX_DEPTH} deep")
        if values > _MAX_VALUES:
            raise LimitError(f"with its aliases it has over {_MAX_VALUES:,} values")
        if characters > _MAX_CHARACTERS:
            raise LimitError(f"with its aliases it has over {_MAX_CHARACTERS:,} characters")
        if documents > MAX_DOCUMENTS:
            raise LimitError(f"it has over {MAX_DOCUMENTS:,} documents")
        yield depth, event
