"""What each ticket was first exchanged for. A stored format: see tests/fixtures/v1/ticket.json.

The pod's owner can edit its booking, so a container that restarts gets what is kept here.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from agents.errors import ReadError
from agents.plugin.checkpoint import Entry
from pipeline.errors import describe
from pipeline.events import MalformedError, decode, encode


class Grant(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    env: dict[str, str]
    mounts: dict[str, str]
    """Paths on the node, by their path in the container."""

    def added_to(self, entry: Entry) -> Entry:
        return entry._replace(env=self.env | entry.env, mounts=self.mounts)


class Tickets:
    """Every call blocks. A grant that a power cut has torn is none, and is made again."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "tickets"
        self._known: dict[str, Grant] = {}

    def completed(self, entries: Iterable[Entry]) -> list[Entry]:
        """Each with what its ticket was exchanged for, if it has been."""
        grants = ((entry, entry.ticket and self._grant(entry.ticket)) for entry in entries)
        return [grant.added_to(entry) if grant else entry for entry, grant in grants]

    def _grant(self, ticket: str) -> Grant | None:
        if ticket not in self._known:
            with contextlib.suppress(OSError, MalformedError):
                self._known[ticket] = decode(self._path(ticket).read_bytes(), Grant)
        return self._known.get(ticket)

    def keep(self, ticket: str, grant: Grant) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path(ticket).write_bytes(encode(grant))
        except OSError as error:
            raise ReadError(
                f"cannot write to {self._folder} ({describe(error)}); give the agent a writable "
                "--state-dir"
            ) from error
        self._known[ticket] = grant

    def all(self) -> set[str]:
        return {path.stem for path in self._folder.glob("*.json")}

    def forget(self, tickets: Iterable[str]) -> None:
        for ticket in tickets:
            self._path(ticket).unlink(missing_ok=True)
            self._known.pop(ticket, None)

    def _path(self, ticket: str) -> Path:
        return self._folder / f"{ticket}.json"
