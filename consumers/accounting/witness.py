"""Notes outside Kafka which time the accounts cover, so that a loss of records is noticed.

The note is in a ConfigMap that the server makes. Helm does not own it, so it outlives an uninstall.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from consumers.accounting.log import own_account, stored_accounts
from consumers.accounting.spans import Spans
from pipeline.accounts import Seconds
from pipeline.bus.base import Bus
from pipeline.errors import GpubusError
from pipeline.events import MalformedError, decode, encode
from pipeline.kube.client import KubeClient, read_object
from pipeline.kube.failures import ignoring
from pipeline.kube.objects import Metadata
from pipeline.slices import sliced
from pipeline.tasks import Outage
from pipeline.topics import ACCOUNTS_KEPT_DAYS, Topic

NAME = "gpubus-accounts"
_KEPT_S = (ACCOUNTS_KEPT_DAYS - 1) * 86400
_BUSY_S, _QUIET_S = 5.0, 300.0
"""The time between two writes of the note, while pods end and while none does."""
_CHECK_EVERY_S = 3600.0
_AGAIN_S = 30.0
_SEEK_EARLIER_S = 600
_TRIES = 5


class Loss(Struct, frozen=True):
    since: Seconds
    until: Seconds
    last_end: Seconds
    """No lost record had a pod that ended after this."""


class Note(Struct, frozen=True, kw_only=True):
    """A stored format: see docs/formats.md."""

    version: Literal[1] = 1
    since: Seconds
    """When the accounts began."""
    head: Seconds | None
    """Where the topic's first span begins. Null while it has none."""
    until: Seconds
    """The end of a recent span."""
    last_end: Seconds
    """The last time at which a stored pod may have ended."""
    lost: tuple[Loss, ...] = ()


class _ConfigMap(Struct):
    metadata: Metadata
    data: dict[str, str] = {}


@dataclass(eq=False)
class Witness:
    client: KubeClient
    bus: Bus
    namespace: str
    topic: str
    clock: Callable[[], float] = time.time

    def __post_init__(self) -> None:
        self._path = f"/api/v1/namespaces/{self.namespace}/configmaps"
        self._outage = Outage(__name__, "noting which time the accounts cover")

    async def losses(self) -> list[Loss]:
        """The spans that are lost now. It writes nothing."""
        _, note = await self._read()
        return self._recent(note and self._compared(note, await self._head()))

    async def fill(self, spans: Sequence[tuple[float, float]]) -> list[Loss]:
        """An import has brought these spans back. Returns what is still lost.

        A pod's last record has all of its hours, so a rest in which no pod ended lacks none.
        """
        filled = Spans(spans)

        def change(note: Note) -> Note:
            lost = tuple(
                Loss(*rest, loss.last_end)
                for loss in note.lost
                for rest in filled.holes(loss.since, loss.until)
                if rest.since == loss.since or rest.since < loss.last_end
            )
            return replace(note, lost=lost, since=min([note.since, *(at for at, _ in spans)]))

        return self._recent(await self._check(change))

    async def accept(self) -> list[Loss]:
        """Forget what is lost, and return it."""
        found = await self.losses()
        await self._check(lambda note: replace(note, lost=()))
        return found

    async def run(self) -> None:
        """Keep the note up to date. Only the leader runs this."""
        while True:
            try:
                note = await self.check()
                self._outage.over()
                await (self._follow(note) if note else asyncio.sleep(1))
            except GpubusError as error:
                self._outage.failed(str(error))
                await asyncio.sleep(_AGAIN_S)

    async def check(self) -> Note | None:
        """Note what the topic has lost, at its beginning or at its end."""
        note = await self._check(lambda note: note)
        if note is None or note.head is None or note.until <= note.head:
            return note
        for history_s in (self.clock() - note.until + _SEEK_EARLIER_S, None):
            spans = Spans()
            async for record in stored_accounts(self.bus, history_s):
                if record.watched:
                    spans.add(record.watched.since, record.watched.until)
            if any(part.since <= note.until <= part.until for part in spans.parts):
                return note
        # The volume was put back from an older copy.
        since = max((part.until for part in spans.parts if part.until < note.until), default=0)
        later = (part.since for part in spans.parts if part.since > note.until)
        loss = Loss(since, min(later, default=note.until), note.last_end)
        return await self._edit(
            lambda new: new and replace(new, until=since, lost=(*new.lost, loss))
        )

    async def _follow(self, note: Note) -> None:
        """Advance the note with the topic, until the next check is due."""
        until, last_end, begun_at = note.until, note.last_end, self.clock()
        saved_at = 0.0
        batches = self.bus.follow([Topic.ACCOUNTS], history_s=begun_at - until + _SEEK_EARLIER_S)
        async with contextlib.aclosing(batches):
            async for batch in batches:
                async for record in sliced(batch.records):
                    if found := own_account(record):
                        until = max(until, found.watched.until if found.watched else 0)
                        last_end = max([last_end, *(t.until for t in found.tenures if t.ended)])
                now = self.clock()
                over = batch.reset or now - begun_at > _CHECK_EVERY_S
                wait_s = 0 if over else _BUSY_S if last_end > note.last_end else _QUIET_S
                if (until, last_end) != (note.until, note.last_end) and now - saved_at >= wait_s:
                    note, saved_at = replace(note, until=until, last_end=last_end), now
                    await self._advance(note)
                if over:
                    return

    async def _advance(self, to: Note) -> None:
        await self._edit(lambda note: note and replace(note, until=to.until, last_end=to.last_end))

    async def _check(self, change: Callable[[Note], Note]) -> Note | None:
        """Change the note, after comparing it with the topic's beginning."""
        head = await self._head()

        def checked(note: Note | None) -> Note | None:
            if note:
                return change(self._compared(note, head))
            if head is None:
                return None
            return change(Note(since=head, head=head, until=head, last_end=self.clock()))

        return await self._edit(checked)

    def _compared(self, note: Note, head: float | None) -> Note:
        if note.head is None or (head is not None and head <= note.head):
            return replace(note, head=head)
        loss = Loss(note.since, self.clock() if head is None else head, note.last_end)
        later = (each for each in note.lost if each.until > loss.until)
        return replace(note, head=head, lost=(loss, *later))

    def _recent(self, note: Note | None) -> list[Loss]:
        """The losses within the topic's retention. Older records have only expired."""
        oldest = self.clock() - _KEPT_S
        lost = (each for each in (note.lost if note else ()) if each.until > oldest)
        return [replace(each, since=max(each.since, oldest)) for each in lost]

    async def _head(self) -> float | None:
        async with contextlib.aclosing(stored_accounts(self.bus, None)) as stored:
            async for record in stored:
                if record.watched:
                    return record.watched.since
        return None

    async def _read(self) -> tuple[_ConfigMap | None, Note | None]:
        try:
            found = await read_object(self.client, f"{self._path}/{NAME}", _ConfigMap)
            text = found.data.get(self.topic) if found else None
            return found, decode(text, Note) if text else None
        except MalformedError as error:
            raise GpubusError(
                f"the ConfigMap {NAME} cannot be read ({error}); delete it, and it is made again"
            ) from error

    async def _edit(self, change: Callable[[Note | None], Note | None]) -> Note | None:
        for _ in range(_TRIES):
            found, old = await self._read()
            if (note := change(old)) == old:
                return note
            data = {self.topic: encode(note).decode()}
            with ignoring(HTTPStatus.CONFLICT):
                if found:
                    version = {"resourceVersion": found.metadata.resource_version}
                    patch = {"metadata": version, "data": data}
                    await self.client.call("PATCH", f"{self._path}/{NAME}", patch)
                else:
                    made = {"metadata": {"name": NAME}, "data": data}
                    await self.client.call("POST", self._path, made)
                return note
        raise GpubusError(f"others keep changing the ConfigMap {NAME}; try again")
