"""Counts the bytes of this process's live Python objects, by the attribute that holds them."""

import asyncio
import functools
import gc
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from types import CoroutineType, FunctionType, ModuleType
from typing import NamedTuple, cast

from aiohttp.client_proto import ResponseHandler
from cachetools import Cache
from msgspec import Raw, Struct

_OURS = ("agents.", "benchmarks.", "consumers.", "gpubus.", "pipeline.")
BOUNDED_BY_HAND = frozenset({"Books._entries", "Mix._window"})
"""Plain containers whose code drops the oldest item at a fixed size."""

_Held = tuple[object, str]
"""An object, and the name of what holds it."""


class Census(NamedTuple):
    unbounded: dict[str, int]
    bounded: dict[str, int]
    """What only stores with a largest size hold."""


def take_census() -> Census:
    """It may run in a thread beside the program, since each container is read in one step."""
    gc.collect()
    everything = gc.get_objects()
    tasks = [each for each in everything if issubclass(type(each), asyncio.Task)]
    modules = [(module, name) for name, module in list(sys.modules.items())]
    roots = [*modules, *((task, "tasks") for task in tasks)]
    return count_from(roots, ((each, "held outside Python") for each in everything))


def count_from(*rounds: Iterable[_Held]) -> Census:
    """Each round of roots counts only what no earlier one leads to."""
    walk, unbounded, bounded = _Walk(), Counter[str](), Counter[str]()
    for roots in rounds:
        stores: list[_Held] = []
        unbounded += walk.count(roots, stores)
        bounded += walk.count(stores)
    return Census(unbounded, bounded)


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        """It keeps each object alive, so that no other is given its id."""
        self._stores: set[int] = set()

    def count(self, roots: Iterable[_Held], stores: list[_Held] | None = None) -> Counter[str]:
        """What these lead to, and is not yet counted. Given `stores`, bounded ones go there."""
        sizes, queue = Counter[str](), deque(roots)
        while queue:
            item, holder = held = queue.popleft()
            if id(item) in self._seen:
                continue
            if stores is not None and (id(item) in self._stores or _is_bounded(item, holder)):
                self._stores.add(id(item))
                stores.append(held)
                continue
            self._seen[id(item)] = item
            sizes[holder] += sys.getsizeof(item, 0) + (len(item) if type(item) is Raw else 0)
            queue.extend(each for each in _parts(item, holder) if id(each[0]) not in self._seen)
        return sizes


def _is_bounded(item: object, holder: str) -> bool:
    if holder in BOUNDED_BY_HAND:
        return True
    # An idle connection keeps its last request or reply. Its transport is still counted.
    if type(item) is ResponseHandler:
        return True
    if type(item) is CoroutineType:
        return item.__qualname__ == "RequestHandler.start"
    if type(item) is deque:
        return item.maxlen is not None
    if type(item) is functools._lru_cache_wrapper:
        return item.cache_info().maxsize is not None
    # `issubclass` would leave a note of each class in the caches of the abstract ones.
    return Cache in type(item).__mro__


def _parts(item: object, holder: str) -> Iterator[_Held]:
    """Not its class, nor a function's globals: those are counted with their module."""
    kind = type(item)
    if type(item) is FunctionType:
        yield from ((part, holder) for part in (item.__closure__, item.__defaults__, item.__code__))
        return
    if issubclass(kind, Struct):  # The collector does not look into most of ours.
        yield from ((getattr(item, name, None), holder) for name in kind.__struct_fields__)
    elif kind is ModuleType or (kind.__dictoffset__ and str(kind.__module__).startswith(_OURS)):
        owner = holder if kind is ModuleType else kind.__name__
        yield from ((value, f"{owner}.{name}") for name, value in vars(item).copy().items())
    elif dict in kind.__mro__:  # Nor does it report keys that are all strings.
        yield from ((key, holder) for key in list(dict.keys(cast(dict[object, object], item))))
    elif type(item) is CoroutineType:
        holder = item.__qualname__
    elif kind.__dictoffset__ and kind.__module__ != "builtins" and not issubclass(kind, type):
        holder = kind.__qualname__
    yield from ((part, holder) for part in gc.get_referents(item) if part is not kind)
