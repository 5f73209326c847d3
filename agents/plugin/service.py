"""The gRPC service that the kubelet calls."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from agents.errors import HandoverError, ReadError
from agents.plugin.wire import SERVICE, wire
from pipeline.tasks import wait_at_most

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

_RECOUNT_S = 1.0


def device_list(ids: Iterable[str]) -> bytes:
    """A device stands for no card, so it has no health of its own."""
    devices = [wire.Device(id=each, health="Healthy") for each in ids]
    message: bytes = wire.DeviceList(devices=devices).SerializeToString()
    return message


@dataclass
class DevicePlugin:
    """The protocol, for one resource."""

    resource: str
    socket_name: str
    ids: Callable[[], Sequence[str]]
    allocate: Callable[[int], Awaitable[Any]]
    """The answer for a container that gets so many devices."""
    verify: Callable[[Sequence[str]], Awaitable[None]] | None = None
    """If there is one, the kubelet calls it with a container's ids before each start."""
    shuns: Callable[[str], bool] | None = None
    """Picks out the ids that a new container should get only if no other is free."""
    _streams: set[asyncio.Event] = field(default_factory=set, init=False)

    @property
    def options(self) -> Any:
        return wire.Options(
            pre_start_required=self.verify is not None,
            get_preferred_allocation_available=self.shuns is not None,
        )

    @property
    def watched(self) -> bool:
        return bool(self._streams)

    def end_streams(self) -> None:
        for ended in self._streams:
            ended.set()

    def handler(self) -> grpc.GenericRpcHandler:
        unary = grpc.unary_unary_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "GetDevicePluginOptions": unary(self._options),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
            "GetPreferredAllocation": unary(self._prefer, wire.PreferenceRequest.FromString),
            "Allocate": unary(self._allocate, wire.AllocateRequest.FromString),
            "PreStartContainer": unary(self._pre_start, wire.DeviceIds.FromString),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _options(self, request: bytes, context: Context) -> Any:
        return self.options.SerializeToString()

    async def _list_and_watch(self, request: bytes, context: Context) -> AsyncIterator[bytes]:
        offered, ended = None, asyncio.Event()
        self._streams.add(ended)
        try:
            while not ended.is_set():
                if offered != (ids := self.ids()):
                    offered = ids
                    yield device_list(ids)
                await wait_at_most(_RECOUNT_S, ended.wait())
        finally:
            self._streams.remove(ended)

    async def _prefer(self, request: Any, context: Context) -> Any:
        reply = wire.PreferenceResponse()
        for choice in request.containers:
            ranked = dict.fromkeys([*choice.included, *sorted(choice.available, key=self.shuns)])
            reply.containers.add(ids=list(ranked)[: choice.size])
        return reply.SerializeToString()

    async def _allocate(self, request: Any, context: Context) -> Any:
        async with _or_abort("Allocate", context):
            if len(request.containers) != 1:
                raise HandoverError(
                    f"the kubelet asked for {len(request.containers)} containers in one call; "
                    "use a kubelet version that the agent supports"
                )
            answer = await self.allocate(len(request.containers[0].ids))
        return wire.AllocateResponse(containers=[answer]).SerializeToString()

    async def _pre_start(self, request: Any, context: Context) -> bytes:
        if self.verify:
            async with _or_abort("PreStartContainer", context):
                await self.verify(request.ids)
        return b""


@contextlib.asynccontextmanager
async def _or_abort(method: str, context: Context) -> AsyncIterator[None]:
    started = time.perf_counter()
    try:
        yield
    except (HandoverError, ReadError) as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"gpubus: {error}")
    finally:
        log.debug("%s took %.1f ms", method, 1000 * (time.perf_counter() - started))
