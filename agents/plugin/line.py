"""The line from the holder to the agent: a Unix socket, with one call in JSON to a connection."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from agents.errors import HandoverError, ReadError
from agents.plugin.registration import answers
from pipeline.errors import GpubusError, describe

Ask = Callable[[str, dict[str, Any]], Awaitable[Any]]
"""Calls a method of the agent's desk, with these arguments."""

SOCKET_NAME = "agent.sock"
_LONGEST = 64 * 2**20
_BACKLOG = 1024
_SENT_WITHIN_S = 30.0


class AbsentError(HandoverError):
    """No agent took the call, or it ended before it had answered."""


async def ask_at(folder: Path, method: str, arguments: dict[str, Any]) -> Any:
    """The caller sets the time limit."""
    try:
        reader, writer = await asyncio.open_unix_connection(folder / SOCKET_NAME, limit=_LONGEST)
        with contextlib.closing(writer):
            writer.write(_line([method, arguments]))
            reply = json.loads(await reader.readline())
    except (OSError, ValueError) as error:
        raise AbsentError("the node's agent is down; check its log") from error
    if "error" in reply:
        raise HandoverError(reply["error"])
    return reply["result"]


@contextlib.asynccontextmanager
async def answering(folder: Path, ask: Ask) -> AsyncIterator[None]:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                async with asyncio.timeout(_SENT_WITHIN_S):
                    method, arguments = json.loads(await reader.readline())
            except (OSError, ValueError):
                return
            try:
                writer.write(_line({"result": await ask(method, arguments)}))
            except (HandoverError, ReadError) as error:
                writer.write(_line({"error": str(error)}))

    path = folder / SOCKET_NAME
    if answers(path):
        raise GpubusError(f"another agent is serving {path}; run one on each node")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        server = await asyncio.start_unix_server(serve, path, limit=_LONGEST, backlog=_BACKLOG)
    except OSError as error:
        raise GpubusError(
            f"cannot listen on {path} ({describe(error)}); give a writable --state-dir"
        ) from error
    with contextlib.closing(server):
        path.chmod(0o600)
        yield


def _line(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"
