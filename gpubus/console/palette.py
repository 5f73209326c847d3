"""Each team's colour and two-letter mark, which it keeps on every page of a console."""

import re
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from consumers.explain.sight import ANOTHER_TEAM

COLOURS = 10
"""console.css has the classes from `c0` to `c9`, and the grey `cx`."""
_MOST = 2000


class Badge(NamedTuple):
    name: str
    colour: str
    mark: str


class Palette:
    def __init__(self) -> None:
        self._badges: dict[str, Badge] = {}
        self._marks: set[str] = set()

    def learn(self, names: Iterable[str]) -> None:
        """In the order of the names, so that two consoles on one cluster mostly agree."""
        for name in sorted(set(names) - self._badges.keys()):
            self.badge(name)

    def badge(self, name: str) -> Badge:
        if name not in self._badges:
            if name == ANOTHER_TEAM or len(self._badges) >= _MOST:
                return Badge(name, "x", "··")
            mark = next(each for each in _marks(name) if each not in self._marks)
            self._marks.add(mark)
            self._badges[name] = Badge(name, str(len(self._badges) % COLOURS), mark)
        return self._badges[name]


def _marks(name: str) -> Iterator[str]:
    """`ta` for team-a and `sp` for speech, and then others. Capitals are for a card's state."""
    words = re.findall(r"[a-z0-9]+", name.rpartition("/")[2].lower()) or ["t"]
    first, letters = words[0][0], "".join(words)[1:]
    yield from (first + word[0] for word in words[1:])
    yield from (first + letter for letter in letters)
    yield from (f"{first}{number}" for number in count(1))
