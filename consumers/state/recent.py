"""Recent use: the mean of the cards held, with each moment worth half after a day."""

from dataclasses import dataclass

HALF_LIFE_S = 24 * 3600.0
RECALLED_S = 4 * HALF_LIFE_S
"""Older use would count for less than a sixteenth."""
PRESENT = 0.03
"""What is held now also counts as if for an hour to come, so that a burst is dealt out in turns."""


@dataclass(slots=True)
class Recent:
    """Starts and ends may be given in any order, so that a restart can add what it has missed."""

    held: int = 0
    _gap: float = 0.0
    """By how much the mean differs from what is held, at `_at`. It fades."""
    _at: float = 0.0

    def change(self, cards: int, at: float) -> None:
        """So many thousandths of a card more were held from this time on."""
        self._add(cards, -cards, at)

    def add(self, other: "Recent") -> None:
        self._add(other.held, other._gap, other._at)

    def mean(self, at: float) -> float:
        return max(0.0, self.held + self._faded(at))

    def rank(self, at: float) -> float:
        """The lowest goes first. It is rounded, so that equal pasts are equal."""
        return round(self.mean(at) + PRESENT * self.held, 3)

    def _add(self, held: int, gap: float, at: float) -> None:
        self.held += held
        if at > self._at:
            self._gap, self._at = self._faded(at) + gap, at
        else:
            self._gap += gap * 0.5 ** ((self._at - at) / HALF_LIFE_S)

    def _faded(self, at: float) -> float:
        return self._gap * 0.5 ** ((at - self._at) / HALF_LIFE_S) if at > self._at else self._gap
