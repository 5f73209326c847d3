"""The gRPC service that the kubelet calls."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

import grpc

from agents.errors import HandoverError, ReadError
from agents.plugin.handover import Handover
from agents.plugin.wire import SERVICE, wire
from pipeline.request import GPU_RESOURCE

log = logging.getLogger(__name__)

T = TypeVar("T")
Context = grpc.aio.ServicerContext[Any, Any]

# Without PreStart, a restarting container can call Allocate outside admission and take the answer
# that was meant for another pod.
OPTIONS = wire.Options(pre_start_required=True)
_RECOUNT_S = 1.0


def device_list(slots: int) -> bytes:
    """A slot stands for no card, so it has no health of its own and the same id in every run."""
    devices = [wire.Device(id=str(slot), health="Healthy") for slot in range(slots)]
    message: bytes = wire.DeviceList(devices=devices).SerializeToString()
    return message


class BasePlugin(ABC):
    """The protocol, for one resource."""

    resource: str
    socket_name: str
    options: Any

    def __init__(self) -> None:
        self._streams: set[asyncio.Event] = set()

    @abstractmethod
    def revision(self) -> object:
        """A cheap value that changes whenever the list of devices does."""

    @abstractmethod
    def devices(self) -> bytes: ...

    @abstractmethod
    async def answer(self, ids: Sequence[str]) -> Any: ...

    @abstractmethod
    async def verify(self, ids: Sequence[str]) -> None: ...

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
                if offered != (revision := self.revision()):
                    offered = revision
                    yield self.devices()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RECOUNT_S):
                        await ended.wait()
        finally:
            self._streams.remove(ended)

    async def _allocate(self, request: Any, context: Context) -> Any:
        answer = await _or_abort("Allocate", self._answer(request), context)
        return wire.AllocateResponse(containers=[answer]).SerializeToString()

    async def _answer(self, request: Any) -> Any:
        if len(request.containers) != 1:
            raise HandoverError(
                f"the kubelet asked for {len(request.containers)} containers in one call; "
                "use a kubelet version that the agent supports"
            )
        return await self.answer(request.containers[0].ids)

    async def _pre_start(self, request: Any, context: Context) -> bytes:
        await _or_abort("PreStartContainer", self.verify(request.ids), context)
        return b""


class PluginService(BasePlugin):
    resource = GPU_RESOURCE
    socket_name = "gpubus.sock"
    options = OPTIONS

    def __init__(self, handover: Handover, slots: Callable[[], int]) -> None:
        super().__init__()
        self._handover = handover
        self._slots = slots

    def revision(self) -> int:
        return self._slots()

    def devices(self) -> bytes:
        return device_list(self._slots())

    async def answer(self, ids: Sequence[str]) -> Any:
        return await self._handover.allocate(len(ids))

    async def verify(self, ids: Sequence[str]) -> None:
        await self._handover.verify(ids)


async def _or_abort(method: str, step: Awaitable[T], context: Context) -> T:
    started = time.perf_counter()
    try:
        return await step
    except (HandoverError, ReadError) as error:
        log.warning("refused a container: %s", error)
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"gpubus: {error}")
    finally:
        log.debug("%s took %.1f ms", method, 1000 * (time.perf_counter() - started))
