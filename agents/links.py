"""Reads how the cards are joined. One suspect bridge can make that take minutes."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pynvml
from msgspec.structs import replace

from agents.nvml_calls import supported
from pipeline.events import Card, Links

_PATIENCE_S = 0.2
"""A healthy machine answers within this, so that its first record has the links."""
_RETRY_S = 300.0
_MAYBE_A_SWITCH = (
    None,
    pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH,
    pynvml.NVML_NVLINK_DEVICE_TYPE_UNKNOWN,
)
"""A virtual machine can hide the switch at the far end of a link that is up."""

ReadFile = Callable[[Path], str]


class LinkReader:
    """Reads the links once for each set of cards, in a thread, so that no heartbeat is late."""

    def __init__(self, nvml: Any, read_sysfs: ReadFile) -> None:
        self._nvml = nvml
        self._read_sysfs = read_sysfs
        self._latest: _Reading | None = None
        self._found: dict[tuple[str, int], Links] = {}

    def described(
        self, cards: Sequence[Card], handles: Mapping[str, Any], now: float
    ) -> list[Card]:
        """The cards with their links, as far as those are known by now."""
        present = [card for card in cards if card.uuid in handles]
        latest = self._latest
        if latest is None or (not latest.is_alive() and latest.outdated(present, now)):
            latest = self._latest = _Reading(self._nvml, self._read_sysfs, present, handles, now)
            latest.start()
            latest.join(_PATIENCE_S)
        if not latest.is_alive():
            self._found = latest.found
        found = self._found
        # Links go by index, and the driver may have numbered the cards anew.
        indexes = {card.uuid: card.index for card in cards}
        if any(indexes.get(uuid) != index for uuid, index in found):
            found = {}
        return [replace(card, links=found.get((card.uuid, card.index))) for card in cards]


class _Reading(threading.Thread):
    def __init__(
        self,
        nvml: Any,
        read_sysfs: ReadFile,
        cards: Sequence[Card],
        handles: Mapping[str, Any],
        now: float,
    ) -> None:
        super().__init__(daemon=True)
        self._nvml = nvml
        self._read_sysfs = read_sysfs
        self._cards = cards
        self._handles = handles
        self._begun_at = now
        self._failed = False
        self.found: dict[tuple[str, int], Links] = {}

    def outdated(self, cards: Sequence[Card], now: float) -> bool:
        retry = self._failed and now >= self._begun_at + _RETRY_S
        return retry or list(map(_identity, cards)) != list(map(_identity, self._cards))

    def run(self) -> None:
        for card in self._cards:
            if (links := self._links(card)) != Links():
                self.found[card.uuid, card.index] = links

    def _links(self, card: Card) -> Links:
        handle, nearest = self._handles[card.uuid], self._nvml.nvmlDeviceGetTopologyCommonAncestor
        peers = [peer for peer in self._cards if peer is not card]
        pcie = {peer.index: self._ask(nearest, handle, self._handles[peer.uuid]) for peer in peers}
        direct, switched = self._nvlinks(handle, peers) if peers else (Counter[int](), 0)
        indexes = range(max(each.index for each in self._cards) + 1)
        return Links(
            numa=self._numa(card),
            switch_links=switched,
            nvlinks=tuple(direct[index] for index in indexes) if direct else (),
            pcie=tuple(map(pcie.get, indexes)) if set(pcie.values()) - {None} else (),
        )

    def _nvlinks(self, handle: Any, peers: Sequence[Card]) -> tuple[Counter[int], int]:
        """The links that are up: by the index of the card at their far end, and to switches."""
        nvml, by_address = self._nvml, {peer.bus_id: peer.index for peer in peers}
        direct, switched = Counter[int](), 0
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
            if self._ask(nvml.nvmlDeviceGetNvLinkState, handle, link):
                far = self._ask(nvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
                if far and far.busId in by_address:
                    direct[by_address[far.busId]] += 1
                else:
                    kind = self._ask(nvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
                    switched += kind in _MAYBE_A_SWITCH
        return direct, switched

    def _numa(self, card: Card) -> int | None:
        if card.bus_id is None:
            return None
        try:
            # NVML writes 00000000:3B:00.0 where Linux writes 0000:3b:00.0.
            domain, _, rest = card.bus_id.lower().partition(":")
            path = Path(f"/sys/bus/pci/devices/{int(domain, 16):04x}:{rest}/numa_node")
            node = int(self._read_sysfs(path))
        except (OSError, ValueError):
            return None
        return node if node >= 0 else None

    def _ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return supported(query, *arguments)
        except pynvml.NVMLError_InvalidArgument:  # The card has no link of that number.
            return None
        except pynvml.NVMLError:
            self._failed = True
            return None


def _identity(card: Card) -> tuple[str, int, bool]:
    return card.uuid, card.index, card.mig
