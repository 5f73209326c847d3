"""The text of `-o yaml`.

PyYAML's own dump judges each key and value anew, in Python. A list of nodes repeats nearly all.
"""

from collections.abc import Iterator
from datetime import date, datetime
from functools import lru_cache

import msgspec
import yaml

_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_JUDGE = yaml.SafeDumper(None)  # type: ignore[arg-type]
_Ends = tuple[yaml.Event, yaml.Event]
_MAP: _Ends = yaml.MappingStartEvent(None, None, implicit=True), yaml.MappingEndEvent()
_LIST: _Ends = yaml.SequenceStartEvent(None, None, implicit=True), yaml.SequenceEndEvent()


def yaml_text(data: object) -> str:
    def events() -> Iterator[yaml.Event]:
        yield from (yaml.StreamStartEvent(), yaml.DocumentStartEvent())
        yield from _events(msgspec.to_builtins(data, builtin_types=(datetime, date)))
        yield from (yaml.DocumentEndEvent(), yaml.StreamEndEvent())

    return str(yaml.emit(events(), Dumper=_Dumper, allow_unicode=True))


def _events(value: object) -> Iterator[yaml.Event]:
    if isinstance(value, dict):
        (start, end), parts = _MAP, [part for pair in value.items() for part in pair]
    elif isinstance(value, list | tuple):
        (start, end), parts = _LIST, list(value)
    else:
        yield _scalar(value)
        return
    yield start
    for part in parts:
        if isinstance(part, str | int | None):
            yield _repeated(part)
        else:
            yield from _events(part)
    yield end


def _scalar(value: object) -> yaml.ScalarEvent:
    """It is quoted if it would else be read as another type, as the text "no" would."""
    node = _JUDGE.yaml_representers[type(value)](_JUDGE, value)
    plain, quoted = (
        _JUDGE.resolve(yaml.ScalarNode, node.value, (bare, not bare)) == node.tag
        for bare in (True, False)
    )
    return yaml.ScalarEvent(None, node.tag, (plain, quoted), node.value)


_repeated = lru_cache(4096, typed=True)(_scalar)
