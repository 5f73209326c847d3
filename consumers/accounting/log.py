"""Reading a topic from some time ago to its end, in slices."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from pipeline.accounts import AccountRecord
from pipeline.bus.base import Batch, Bus, BusError, Record
from pipeline.events import MalformedError, decode
from pipeline.slices import pause, sliced
from pipeline.topics import Topic

_SILENCE_S = 20.0
_IMPORTED = b'{"imported":'


async def past_batches(
    bus: Bus, topic: Topic, history_s: float | None, silence_s: float = _SILENCE_S
) -> AsyncGenerator[Batch]:
    clock = asyncio.get_running_loop().time
    batches, heard_at = bus.follow([topic], history_s=history_s), clock()
    async with contextlib.aclosing(batches):
        async for batch in batches:
            await pause()  # A batch that was already fetched comes without a turn of the loop.
            yield batch
            # A long read has more to come by its end, and must leave no hole before the present.
            if batch.replayed and not batch.unread:
                return
            if batch.records:
                heard_at = clock()
            elif clock() - heard_at > silence_s:
                break
    raise BusError(
        f"the {topic} topic has given no answer for {silence_s:g} s; "
        "check that Kafka runs, and run gpubus doctor"
    )


async def replayed(bus: Bus, topic: Topic, history_s: float | None) -> AsyncGenerator[Record]:
    async with contextlib.aclosing(past_batches(bus, topic, history_s)) as batches:
        async for batch in batches:
            if batch.reset:
                raise BusError(f"the {topic} topic changed while it was read; try again")
            async for record in sliced(batch.records):
                yield record


def is_imported(record: Record) -> bool:
    """Whether it is a piece of an import. Those are large, so this does not parse it."""
    return (record.value or b"").startswith(_IMPORTED)


def parsed(record: Record) -> AccountRecord | None:
    """None if it is malformed."""
    with contextlib.suppress(MalformedError):
        return decode(record.value or b"", AccountRecord, deep=False)
    return None


def own_account(record: Record) -> AccountRecord | None:
    """The decoded record, or None if it is malformed or a piece of an import."""
    return None if is_imported(record) else parsed(record)


async def stored_accounts(bus: Bus, history_s: float | None) -> AsyncGenerator[AccountRecord]:
    """The records that servers wrote, without the imports."""
    async with contextlib.aclosing(replayed(bus, Topic.ACCOUNTS, history_s)) as stored:
        async for record in stored:
            if found := own_account(record):
                yield found
