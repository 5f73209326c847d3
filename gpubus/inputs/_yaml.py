"""YAML as kubectl reads it, and limits that hold before a file is parsed whole."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

import yaml

_MAX_DEPTH = 100
_MAX_VALUES = 2_000_000
_TAG = "tag:yaml.org,2002:"
_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_FALSE = "n|N|no|No|NO|false|False|FALSE|off|Off|OFF"
_PLAIN = {
    "null": "~|null|Null|NULL|",
    "bool": f"{_TRUE}|{_FALSE}",
    "merge": "<<",
    "int": r"[-+]?(0[xX](_*[0-9a-fA-F])+|0[bB](_*[01])+|0[oO](_*[0-7])+|[0-9][0-9_]{0,99})",
    "float": r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]{1,2})?",
}
"""Those of Go's yaml.v2, which has no dates, no base 60 and no `=`."""


class _KubectlLoader(yaml.CSafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own class attribute)
        None: [(_TAG + tag, re.compile(rf"({form})\Z")) for tag, form in _PLAIN.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Keys become text, and a key with nothing after it is a key that is not there."""
        found = super().construct_mapping(node, deep).items()
        return {
            str(key).lower() if isinstance(key, bool) else str(key): value
            for key, value in found
            if value is not None
        }


def _number(_: _KubectlLoader, node: yaml.ScalarNode) -> int | float:
    text = node.value.replace("_", "")
    if re.fullmatch("[-+]?0[0-7]+", text):
        return int(text, 8)
    if re.fullmatch("[-+]?(0[xXbBoO].+|[1-9][0-9]*)", text):
        return int(text, 0)
    value = float(text)
    return int(value) if value.is_integer() else value  # On its way kubectl writes it as JSON.


_KubectlLoader.add_constructor(_TAG + "bool", lambda _, node: node.value in _TRUE.split("|"))
_KubectlLoader.add_constructor(_TAG + "int", _number)
_KubectlLoader.add_constructor(_TAG + "float", _number)
_KubectlLoader.add_constructor(_TAG + "timestamp", lambda _, node: node.value)


def kubectl_documents(text: str) -> list[Any]:
    """Raises YAMLError."""
    total, starts, sizes = 0, [], dict[str | None, int]()
    for _, event in events(text):
        if isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor, total))
            sizes[event.anchor] = _MAX_VALUES  # What contains itself has no end.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = starts.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if total > _MAX_VALUES:
            raise yaml.YAMLError(f"with its aliases it has over {_MAX_VALUES:,} values")
    try:
        return [document for document in yaml.load_all(text, _KubectlLoader) if document]
    except ValueError as error:  # Such as `!!int x`.
        raise yaml.YAMLError(str(error)) from error


def events(text: str) -> Iterator[tuple[int, yaml.Event]]:
    """Each with how many collections are around it. Deep nesting would crash libyaml's loader."""
    depth = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        depth -= isinstance(event, yaml.CollectionEndEvent)
        yield depth, event
        depth += isinstance(event, yaml.CollectionStartEvent)
        if depth > _MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it is nested over {_MAX_DEPTH} deep")
