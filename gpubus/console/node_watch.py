"""Follows the nodes through the server's watch, for as long as a page asks for them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

from msgspec import Raw, Struct

from consumers.api.items import NodeItem
from gpubus.client.discovery import Access
from gpubus.console.readings import OFTEN_S, Reading
from pipeline.errors import GpubusError
from pipeline.events import MalformedError, decode

Nodes = dict[str, NodeItem]

_SILENCE_S = 15
_UNASKED_S = 30


class _Line(Struct):
    type: str
    object: Raw


class NodeWatch:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._reading = Reading[Nodes]()
        self._asked_at = 0.0
        self._task: asyncio.Task[None] | None = None

    def begin(self) -> None:
        self._asked_at = time.monotonic()
        if self._task is None or self._task.done():
            self._reading.news.clear()
            self._task = asyncio.create_task(self._run())

    async def get(self) -> Reading[Nodes]:
        self.begin()
        await self._reading.wait()
        return self._reading

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    @property
    def _wanted(self) -> bool:
        return time.monotonic() - self._asked_at < _UNASKED_S

    async def _run(self) -> None:
        while self._wanted:
            try:
                await self._follow()
            except (GpubusError, MalformedError) as error:
                self._reading.fail(error)
                await asyncio.sleep(OFTEN_S)

    async def _follow(self) -> None:
        """What was held is replaced only once the new list is whole.

        An orderly end is no fault, as when a token has run out: the next watch has a new one.
        """
        nodes, whole = Nodes(), False
        async with contextlib.aclosing(self._lines()) as lines:
            async for line in lines:
                if line.type == "ERROR" or not self._wanted:
                    break
                if line.type == "BOOKMARK":
                    whole = True
                elif line.type == "DELETED":
                    nodes.pop(decode(line.object, NodeItem).name, None)
                else:
                    node = decode(line.object, NodeItem)
                    nodes[node.name] = node
                if whole:
                    self._reading.put(nodes)
        if self._wanted and not whole:
            raise GpubusError("the server ended its watch before it had listed the nodes")

    async def _lines(self) -> AsyncGenerator[_Line, None]:
        client, rest = await self._access.server(), b""
        async for piece in client.stream("/v1/nodes?watch=true", silence_s=_SILENCE_S):
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                yield decode(line, _Line)
