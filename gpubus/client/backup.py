"""Writing a backup of the accounts to a file, and restoring one."""

import contextlib
import gzip
import os
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import IO

from msgspec import Raw

from consumers.accounting.backup import own_record
from consumers.accounting.spans import Span, Spans
from consumers.api.accounts import MOST_S
from consumers.api.backup import Coverage, LostSpan, LostSpans
from gpubus.client.server import ServerClient
from pipeline.accounts import Imported
from pipeline.backup import FORMAT, VERSION, Header, Line, Trailer
from pipeline.bus.base import MAX_RECORD_BYTES
from pipeline.errors import GpubusError, UsageError, describe
from pipeline.events import MalformedError, decode

_PIECE_BYTES = 2**18
_LONGEST_LINE = MAX_RECORD_BYTES + 100
_GZIP = b"\x1f\x8b"


@dataclass
class Contents:
    """A summary of a backup that was read to its end."""

    logs: dict[int, Spans] = field(default_factory=dict)
    """The time that each log covers."""
    trailer: Trailer = field(default_factory=lambda: Trailer(0))

    @property
    def extents(self) -> list[Span]:
        parts = (spans.parts for spans in self.logs.values())
        return [Span(each[0].since, each[-1].until) for each in parts if each]


async def export(client: ServerClient, path: Path) -> Contents:
    """The file is replaced only by a backup that has been read back whole."""
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is no plain file; name the file to write")
    path = path.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".gpubus-", dir=path.parent) as folder:
            draft = Path(folder, "backup")
            draft.touch(0o600)
            with draft.open("r+b") as file:
                with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file) as packed:
                    async for piece in client.stream("/v1/accounts/export", silence_s=MOST_S):
                        packed.write(piece)
                file.flush()
                os.fsync(file.fileno())
                try:
                    contents = _checked(file, "the server's reply")
                except UsageError as error:
                    raise GpubusError(str(error)) from error
            draft.replace(path)
    except OSError as error:
        raise GpubusError(f"cannot write {path} ({describe(error)}); choose another") from error
    return contents


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[IO[bytes], Contents]]:
    """Raises UsageError unless the file is a whole backup."""
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is no plain file; a backup is read twice, so save it to one")
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {path} ({describe(error)}); check its name") from error
    with file:
        yield file, _checked(file, str(path))


async def restore(
    client: ServerClient, file: IO[bytes], contents: Contents
) -> tuple[list[Span], list[LostSpan]]:
    """Returns the time that the accounts have gained, and what is still lost."""
    known = Spans((await client.fetch("/v1/accounts/coverage", Coverage, timeout_s=MOST_S)).spans)
    gained = Spans()
    lines = (each for each in _lines(file, "the file") if isinstance(each, Line))
    for log, own in groupby(lines, lambda line: line.log):
        spans = contents.logs[log].parts
        if new := [hole for span in spans for hole in known.holes(*span)]:
            name = uuid.uuid4().hex
            for records in _pieces(line.record for line in own):
                await client.fetch(
                    "/v1/accounts/import", object, Imported(id=name, records=records)
                )
            await client.fetch("/v1/accounts/import", object, Imported(id=name, spans=(*spans,)))
            known.update(spans)
            gained.update(new)
    filled = Coverage([*contents.extents])
    return gained.parts, (await client.fetch("/v1/accounts/filled", LostSpans, filled)).items


def _pieces(records: Iterable[Raw]) -> Iterator[tuple[Raw, ...]]:
    piece: list[Raw] = []
    size = 0
    for record in records:
        if piece and size + len(record) > _PIECE_BYTES:
            yield tuple(piece)
            piece, size = [], 0
        piece.append(record)
        size += len(record)
    yield tuple(piece)


def _checked(file: IO[bytes], name: str) -> Contents:
    contents = Contents()
    for number, line in enumerate(_lines(file, name), 2):
        if isinstance(line, Trailer):
            contents.trailer = line
            continue
        try:
            watched = own_record(line.record).watched
        except MalformedError as error:
            raise _damaged(name, f"line {number} is no account: {error}") from error
        spans = contents.logs.setdefault(line.log, Spans())
        if watched and watched.since <= watched.until:
            spans.add(watched.since, watched.until)
    return contents


def _lines(file: IO[bytes], name: str) -> Iterator[Line | Trailer]:
    """The lines after the header. The file may be compressed or not."""
    file.seek(0)
    packed = file.read(len(_GZIP)) == _GZIP
    file.seek(0)
    source = gzip.GzipFile(fileobj=file, mode="rb") if packed else file
    texts = iter(lambda: source.readline(_LONGEST_LINE), b"")
    count = log = 0
    try:
        _check_header(next(texts, b""), name)
        for text in texts:
            try:
                line = decode(text, Line, deep=False)
            except MalformedError:
                trailer = decode(text, Trailer, deep=False)
                if trailer.records != count or any(rest.strip() for rest in texts):
                    raise _damaged(name, "it has other lines than it was written with") from None
                yield trailer
                return
            if line.log < log:
                raise _damaged(name, f"line {count + 2} is out of order")
            count, log = count + 1, line.log
            yield line
    except MalformedError as error:
        raise _damaged(name, f"line {count + 2} is cut short or is no record") from error
    except (OSError, EOFError, zlib.error) as error:
        raise _damaged(name, describe(error)) from error
    raise _damaged(name, "it is cut short")


def _check_header(text: bytes, name: str) -> None:
    header = None
    with contextlib.suppress(MalformedError):
        header = decode(text, Header, deep=False)
    if header is None or header.format != FORMAT:
        raise UsageError(f"{name} is no backup of the accounts; gpubus accounts export writes one")
    if header.version != VERSION:
        raise UsageError(
            f"{name} has version {header.version}, and this gpubus reads {VERSION}; use a newer one"
        )


def _damaged(name: str, cause: str) -> UsageError:
    return UsageError(f"{name} is no whole backup ({cause}); use another copy, or export again")
