"""Copying the accounts out of the topic, and back into it."""

import contextlib
from collections.abc import AsyncGenerator, Iterable
from itertools import chain

from msgspec import UNSET, Raw, Struct
from msgspec.structs import replace

from consumers.accounting.books import Books
from consumers.accounting.imports import Imports
from consumers.accounting.keeper import records
from consumers.accounting.log import is_imported, parsed, replayed
from consumers.accounting.spans import Span, Spans
from pipeline.accounts import KEY, AccountRecord, Imported, Watched
from pipeline.backup import FORMAT, VERSION, Header, Line, Trailer
from pipeline.bus.base import MAX_RECORD_BYTES, Bus
from pipeline.errors import UsageError
from pipeline.events import MalformedError, decode, encode
from pipeline.slices import sliced
from pipeline.topics import Topic


async def exported(bus: Bus, books: Books) -> AsyncGenerator[bytes]:
    """The lines of a backup, which is right up to this moment."""
    imports, trailer = Imports(), Trailer(0)

    def line(log: int, value: bytes) -> bytes:
        trailer.records += 1
        return encode(Line(log, Raw(value.replace(b"\n", b" ")))) + b"\n"

    yield encode(Header(FORMAT, VERSION)) + b"\n"
    with books.stored_meanwhile() as missed:
        async with contextlib.aclosing(replayed(bus, Topic.ACCOUNTS, None)) as stored:
            async for record in stored:
                if is_imported(record):
                    imports.note(record)
                elif (found := parsed(record)) and found.imported is UNSET:
                    yield line(0, record.value or b"")
                else:
                    trailer.malformed += 1
        # A slow caller must not stretch the draft, so it is made before any of it is sent.
        draft = records(chain(missed, books.draft(closing=True)))
        values = [value async for value, _ in sliced(draft)]
    for value in values:
        yield line(0, value)
    for log, source in enumerate(imports.finished.values(), 1):
        async with contextlib.aclosing(source.values(bus, books.clock())) as earlier:
            async for value in earlier:
                yield line(log, value)
    yield encode(trailer) + b"\n"


class _Spanned(Struct, gc=False):
    watched: Watched | None = None


async def covered(bus: Bus, books: Books) -> list[Span]:
    """The time that the accounts cover, by the servers' own records or by an import."""
    imports, spans = Imports(), Spans()
    with books.stored_meanwhile() as missed:
        async for record in replayed(bus, Topic.ACCOUNTS, None):
            if is_imported(record):
                imports.note(record)
                continue
            with contextlib.suppress(MalformedError):
                spans.update(_spans([decode(record.value or b"", _Spanned, deep=False).watched]))
        spans.update(_spans(chain(missed, books.draft(closing=False))))
    for source in imports.finished.values():
        spans.update(source.watched.parts)
    return spans.parts


def _spans(items: Iterable[object]) -> list[Span]:
    return [Span(each.since, each.until) for each in items if isinstance(each, Watched)]


async def store(bus: Bus, piece: Imported) -> None:
    """One piece of an import. Raises UsageError if it has anything but accounts."""
    until = 0.0
    async for text in sliced(piece.records):
        try:
            record = own_record(text)
        except MalformedError as error:
            raise UsageError(f"a record is no account ({error}); export the file again") from error
        times = [each.until for each in (*record.tenures, record.watched) if each]
        until = max([until, *times])
    if any(since > end for since, end in piece.spans or ()):
        raise UsageError("a span ends before it begins; export the file again")
    value = encode({"imported": replace(piece, until=until), "version": 1})
    if len(value) > MAX_RECORD_BYTES:
        raise UsageError(f"a piece has over {MAX_RECORD_BYTES:,} bytes; send fewer records in each")
    await bus.publish(Topic.ACCOUNTS, KEY, value)


def own_record(text: Raw) -> AccountRecord:
    """Decode a record that a server wrote, and not an import. Raises MalformedError."""
    record = decode(text, AccountRecord, deep=False)
    if record.imported is not UNSET:
        raise MalformedError("it is itself a piece of an import")
    return record
