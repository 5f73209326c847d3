"""A deep copy of the view's parts that shares their values, and so is quick enough for the loop."""

import copy
from collections import deque
from functools import cache, partial
from itertools import chain
from types import FunctionType, MethodType
from typing import Any, TypeVar

from msgspec import Struct

from consumers.state.pods import GpuPod

T = TypeVar("T")

_CONTAINERS = (dict, list, set, deque)
_OWN_MODULES = ("consumers.", "cachetools")


@cache
def _is_value(kind: type) -> bool:
    """The view replaces these, and never edits them."""
    if issubclass(kind, (*_CONTAINERS, GpuPod, MethodType, FunctionType, partial)):
        return False
    immutable = issubclass(kind, (Struct, tuple, str, int))
    return immutable or not kind.__module__.startswith(_OWN_MODULES)


def copied(original: T, memo: dict[int, Any]) -> T:
    """`memo` has, by `id`, what stands in the copy for an object."""
    kind: Any = type(original)
    if _is_value(kind):
        return original
    if id(original) not in memo:
        _copy(original, memo)
    found: T = memo[id(original)]
    return found


def _copy(original: Any, memo: dict[int, Any]) -> None:
    kind: Any = type(original)
    key = id(original)
    if kind is GpuPod:
        memo[key] = original.__copy__()
    elif kind is MethodType:
        memo[key] = MethodType(original.__func__, copied(original.__self__, memo))
    elif kind is partial:
        memo[key] = partial(original.func, *(copied(each, memo) for each in original.args))
    elif kind is FunctionType:
        if original.__closure__:
            raise TypeError(f"{original.__qualname__} would reach the original; make it a method")
        memo[key] = original
    elif kind is set:
        memo[key] = set(original)
    elif kind in (list, deque):
        items = memo[key] = copy.copy(original)
        items.clear()
        items.extend([copied(each, memo) for each in original])
    else:
        _fill(memo.setdefault(key, kind.__new__(kind)), original, memo)


def _fill(new: Any, original: Any, memo: dict[int, Any]) -> None:
    if isinstance(original, dict):
        new.update(_entries(original, memo))
    for name in getattr(original, "__dict__", None) or getattr(original, "__slots__", ()):
        object.__setattr__(new, name, copied(getattr(original, name), memo))


def _entries(original: dict[Any, Any], memo: dict[int, Any]) -> dict[Any, Any]:
    """The view's large maps hold values, or maps of values, and need no call for each entry."""
    kinds = set(map(type, original.values()))
    if all(map(_is_value, kinds)):
        return original
    if kinds == {dict} and not any(map(memo.__contains__, map(id, original.values()))):
        inner = chain.from_iterable(map(dict.values, original.values()))
        if all(map(_is_value, set(map(type, inner)))):
            return dict(zip(original, map(dict.copy, original.values()), strict=True))
    return {key: memo.get(id(each)) or copied(each, memo) for key, each in original.items()}
