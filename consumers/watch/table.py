"""A copy of the view in some format, which says what changed each time it catches up."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

from consumers.explain.sight import Sight
from consumers.state.changes import Changes
from consumers.state.view import View
from pipeline.slices import batches, sliced, sliced_in_order

T = TypeVar("T")

_TOUCHES_A_PART = 100


class Source(ABC, Generic[T]):
    """Renders the view as objects, a group at a time. A group is mostly one node or one pod."""

    def __init__(self, view: View) -> None:
        self.view = view

    @abstractmethod
    def everything(self) -> Iterable[str]:
        """All groups."""

    @abstractmethod
    def touched(self, changes: Changes) -> Iterable[str]:
        """The groups that may differ after these changes."""

    @abstractmethod
    def render(self, group: str) -> Mapping[str, T]:
        """The group's objects by key. No two groups have the same key."""

    def homes(self, item: T) -> Iterable[str]:
        """The namespaces of which the object tells."""
        return ()

    def narrowed(self, item: T, sight: Sight) -> T | None:
        """What a tenant sees of it, which may depend only on which of its `homes` they see."""
        return None

    async def groups(self) -> list[str]:
        """`everything`, in slices if that is long work."""
        return list(self.everything())

    async def in_slices(self) -> AsyncIterator[T]:
        """Every object, with each group as it is when its turn comes."""
        async for group in sliced_in_order(await self.groups()):
            for item in self.render(group).values():
                yield item


SourceOf = Callable[[View], Source[T]]


def pods_on(view: View, nodes: Iterable[str]) -> set[str]:
    return {charge.uid for node in nodes for charge in view.ledger.on(node)}


class Change(NamedTuple, Generic[T]):
    key: str
    old: T | None
    new: T | None


class Table(Generic[T]):
    def __init__(self, source: Source[T], changes: Changes) -> None:
        self.items: dict[str, T] = {}
        self.source = source
        self._changes = changes
        self._keys: dict[str, tuple[str, ...]] = {}
        self._due: set[str] = set()
        self._begun = False

    @property
    def whole(self) -> bool:
        """Whether the last catch-up ran to its end."""
        return self._begun and not self._due

    async def catch_up(self) -> list[Change[T]]:
        """Deletions come first. It works in slices, with waiting calls answered in between.

        It stops while the view is not ready, as what is missing then has not really gone.
        """
        source, due = self.source, self._due
        if not self._begun:
            due.update(await source.groups())
            self._begun = True
        async for changes in sliced(_in_parts(self._changes.take())):
            due.update(source.touched(changes))
        found: list[Change[T]] = []
        async for _ in sliced(range(len(due))):
            if not source.view.ready:
                break
            found += self._redo(due.pop())
        in_order = sliced_in_order(found, lambda change: (change.new is not None, change.key))
        return [change async for change in in_order]

    def _redo(self, group: str) -> Iterator[Change[T]]:
        fresh = self.source.render(group)
        for key in self._keys.pop(group, ()):
            if key not in fresh:
                yield Change(key, self.items.pop(key), None)
        if fresh:
            self._keys[group] = tuple(fresh)
        for key, item in fresh.items():
            if item != (old := self.items.get(key)):
                self.items[key] = item
                yield Change(key, old, item)


def _in_parts(changes: Changes) -> Iterator[Changes]:
    """Split the changes into batches, since after an outage every node has changed at once."""
    for kind in Changes.__slots__:
        for batch in batches(getattr(changes, kind), _TOUCHES_A_PART):
            part = Changes()
            getattr(part, kind).update(batch)
            yield part
