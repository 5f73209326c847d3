"""YAML and JSON as kubectl reads them.

PyYAML and ruamel.yaml refuse JSON objects in a row and unknown tags, and type scalars by other
rules than kubectl's. So values are built here from libyaml's events.
"""

import base64
import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from gpubus.inputs.yaml_events import MAX_DOCUMENTS, LimitError, events
from pipeline.errors import UsageError
from pipeline.events import decode

_LONGEST_NUMBER = 100
_TAG = "tag:yaml.org,2002:"
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("~", "null", "Null", "NULL", "")),
    **dict.fromkeys(
        ("y", "Y", "yes", "Yes", "YES", "true", "True", "TRUE", "on", "On", "ON"), True
    ),
    **dict.fromkeys(
        ("n", "N", "no", "No", "NO", "false", "False", "FALSE", "off", "Off", "OFF"), False
    ),
}
_NUMBER = re.compile(
    r"[-+]?(0[xX](_*[0-9a-fA-F])+|0[bB](_*[01])+|0[oO](_*[0-7])+"
    r"|(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]{1,2})?)"
)
"""Go's yaml.v2 has no dates and no base 60."""
_TYPED = {_TAG + name for name in ("null", "bool", "int", "float")}
_SPACE = re.compile(r"\s*")


def kubectl_documents(text: str) -> list[Any]:
    """JSON objects in a row, and whatever follows them as YAML. Raises YAMLError."""
    # Files that were joined with `cat` keep their byte order marks.
    text, documents, end = text.replace("\n\ufeff", "\n"), [], 0
    for document, end in _json_objects(text):  # noqa: B007 (The last end is used below.)
        documents.append(document)
        if len(documents) > MAX_DOCUMENTS:
            raise LimitError(f"it has over {MAX_DOCUMENTS:,} documents")
    rest = "\n" * text.count("\n", 0, end) + text[end:]  # Messages keep their line numbers.
    return [each for each in (*documents, *_Builder(rest).documents()) if each]


def _json_objects(text: str) -> Iterator[tuple[Any, int]]:
    """The JSON objects at the start of the text, each with the offset of its end."""
    decoder, end = json.JSONDecoder(object_pairs_hook=_mapping, parse_float=_number), 0
    while (space := _SPACE.match(text, end)) and text.startswith("{", space.end()):
        try:
            document, end = decoder.raw_decode(text, space.end())
            decode(text[space.end() : end], dict[str, Any], deep=False)  # Python's reader is lax.
        except (ValueError, RecursionError):
            return
        yield document, end


class _Builder:
    def __init__(self, text: str) -> None:
        self._events = (event for _, event in events(text))
        self._anchors: dict[str | None, Any] = {}

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._anchors.clear()
                yield self._value(event)

    def _value(self, event: yaml.NodeEvent) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _error(event, f"no anchor &{event.anchor} comes before its alias")
            return self._anchors[event.anchor]
        self._anchors[event.anchor] = event
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(each) for each in iter(self._next, None)]
        else:
            value = _mapping(self._pairs())
        if self._anchors[event.anchor] is event:  # Unless an inner anchor took its name.
            self._anchors[event.anchor] = value
        return value

    def _next(self) -> yaml.NodeEvent | None:
        """None at the end of a collection."""
        event = next(self._events)
        return event if isinstance(event, yaml.NodeEvent) else None

    def _pairs(self) -> Iterator[tuple[str, Any]]:
        """A later pair replaces an earlier one, even if it comes from a merge."""
        while (first := self._next()) is not None:
            key, value = self._value(first), self._value(self._next() or first)
            if key == "<<":
                for merged in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        raise _error(first, "<< merges only maps")
                    yield from merged.items()
            elif key is None or isinstance(key, list | dict):
                raise _error(first, "a key is no text, as in a template that is not filled in")
            else:
                yield str(key).lower() if isinstance(key, bool) else str(key), value


def _mapping(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Leave out the keys whose value is null, as kubectl does."""
    return {key: value for key, value in dict(pairs).items() if value is not None}


def _scalar(event: yaml.ScalarEvent) -> Any:
    """The scalar's value. Quotes make it text, and so does a tag that is not known."""
    text, typed = event.value, event.tag in _TYPED
    try:
        if event.tag == _TAG + "binary":
            return base64.b64decode(text).decode(errors="replace")
        if typed or not (event.tag or event.style):
            if text in _WORDS:
                return _WORDS[text]
            if typed or (len(text) <= _LONGEST_NUMBER and _NUMBER.fullmatch(text)):
                return _number(text)
    except ValueError:
        raise _error(event, f"{text[:60]!r} is no {event.tag}") from None
    return text


def _number(text: str) -> int | float:
    if len(text := text.replace("_", "")) > _LONGEST_NUMBER:
        raise ValueError("too long for a number")
    if re.fullmatch("[-+]?0[0-7]+", text):
        return int(text, 8)
    if re.fullmatch("[-+]?(0[xXbBoO].+|[1-9][0-9]*)", text):
        return int(text, 0)
    value = float(text)
    return int(value) if value.is_integer() else value  # On its way kubectl writes it as JSON.


def _error(event: yaml.Event, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns a YAMLError into a UsageError of one line, which names the place in this file."""
    try:
        yield
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path} line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", str(error).partition("\n")[0])
        cure = "correct the YAML, indenting with spaces"
        raise UsageError(
            f"{where}: {problem[:200]}; {'trim it' if isinstance(error, LimitError) else cure}"
        ) from error
