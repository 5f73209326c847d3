"""gRPC calls to one of the kubelet's Unix sockets."""

import asyncio
from pathlib import Path
from typing import Protocol

import grpc

from agents.errors import ReadError

_OPTIONS = [
    # grpcio would send the socket's path as the authority, which some servers refuse.
    ("grpc.default_authority", "localhost"),
    ("grpc.max_receive_message_length", 16 * 2**20),
    # Else a new channel would inherit the old one's reconnect back-off.
    ("grpc.use_local_subchannel_pool", 1),
]
_TIMEOUT_S = 3.0
_RATE_LIMIT_PAUSES_S = (0.02, 0.05, 0.1, 0.2, 0.4)


class Channel(Protocol):
    async def call(self, method: str, request: bytes, /) -> bytes:
        """One unary call. Raises ReadError."""


class KubeletChannel:
    """Reconnects after any failure, since a kubelet that restarts makes a new socket."""

    def __init__(self, socket: Path) -> None:
        self._socket = socket
        self._channel: grpc.aio.Channel | None = None

    async def call(self, method: str, request: bytes) -> bytes:
        pauses = iter(_RATE_LIMIT_PAUSES_S)
        while True:
            if self._channel is None:
                self._channel = grpc.aio.insecure_channel(f"unix:{self._socket}", _OPTIONS)
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(method)
            try:
                return await call(request, timeout=_TIMEOUT_S)
            except grpc.aio.AioRpcError as error:
                limited = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
                if limited and (pause := next(pauses, None)):
                    await asyncio.sleep(pause)
                    continue
                await self.aclose()
                raise ReadError(
                    f"the kubelet at {self._socket} failed ({error.code().name}); "
                    "check that it runs and that the socket's folder is mounted"
                ) from error

    async def aclose(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            await channel.close(None)
