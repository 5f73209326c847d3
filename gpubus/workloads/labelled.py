"""Finds objects by their labels, without a pass over all of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

from pipeline.kube.selectors import LabelSelector

T = TypeVar("T")


class Labelled(Generic[T]):
    def __init__(self, items: Iterable[tuple[str, Mapping[str, str], T]]) -> None:
        """Each comes after its namespace and its labels."""
        self._items = list(items)
        self._at: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for at, (namespace, labels, _) in enumerate(self._items):
            self._at[(namespace,)].append(at)
            for key, value in labels.items():
                self._at[namespace, key, value].append(at)

    def chosen(self, namespace: str, *selectors: LabelSelector) -> list[T]:
        """Those that any of the selectors matches, in the order in which they were given."""
        found: set[int] = set()
        for selector in selectors:
            bounds = [[self._at[(namespace,)]]] + [
                [self._at[namespace, each.key, value] for value in each.values or ()]
                for each in selector.requirements
                if each.operator == "In"
            ]
            for part in min(bounds, key=lambda parts: sum(map(len, parts))):
                found.update(at for at in part if selector.matches(self._items[at][1]))
        return [self._items[at][2] for at in sorted(found)]
