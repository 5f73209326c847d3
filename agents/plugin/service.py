"""The gRPC service that the kubelet calls."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from agents.errors import HandoverError, ReadError
from agents.plugin.handover import Handover
from agents.plugin.wire import SERVICE, wire
from pipeline.events import Card
from pipeline.gpushare import card_units
from pipeline.manifests import GPUSHARE_MEMORY, GpushareUnit
from pipeline.request import GPU_RESOURCE
from pipeline.tasks import wait_at_most

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

SOCKET_NAME = "gpubus.sock"
_RECOUNT_S = 1.0


def device_list(counts: Mapping[str, int]) -> bytes:
    """A device stands for no card, so it has no health of its own and the same id in every run."""
    ids = (f"{prefix}{number}" for prefix, count in counts.items() for number in range(count))
    devices = [wire.Device(id=each, health="Healthy") for each in ids]
    message: bytes = wire.DeviceList(devices=devices).SerializeToString()
    return message


@dataclass
class DevicePlugin:
    """The protocol, for one resource."""

    resource: str
    socket_name: str
    counts: Callable[[], Mapping[str, int]]
    """How many devices there are, by the prefix of their ids."""
    allocate: Callable[[int], Awaitable[Any]]
    """The answer for a container that gets so many devices."""
    verify: Callable[[Sequence[str]], Awaitable[None]] | None = None
    """If there is one, the kubelet calls it with a container's ids before each start."""
    _streams: set[asyncio.Event] = field(default_factory=set, init=False)

    @property
    def options(self) -> Any:
        return wire.Options(pre_start_required=self.verify is not None)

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
                if offered != (counts := self.counts()):
                    offered = counts
                    yield device_list(counts)
                await wait_at_most(_RECOUNT_S, ended.wait())
        finally:
            self._streams.remove(ended)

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


def gpu_plugin(handover: Handover, slots: Callable[[], int]) -> DevicePlugin:
    # Without PreStart, a restarting container can call Allocate outside admission and take the
    # answer that was meant for another pod.
    return DevicePlugin(
        GPU_RESOURCE, SOCKET_NAME, lambda: {"": slots()}, handover.allocate, handover.verify
    )


def gpushare_stand_in(
    cards: Callable[[], Sequence[Card]],
    unit: GpushareUnit,
    require_slot: Callable[[], Awaitable[None]],
) -> DevicePlugin:
    """Stands in for gpushare's device plugin on a node that had it.

    A kubelet that has known a plugin for `aliyun.com/gpu-mem` needs one from then on: without it,
    it restarts no container that has the resource and admits no new one. These devices give
    nothing, and need no verifying, since the card's own hand-over is verified.
    """

    def counts() -> dict[str, int]:
        """gpushare's ids, since a kubelet that restarts looks for those that its pods hold."""
        return {f"{card.uuid}-_-": card_units(card, unit) for card in cards()}

    async def allocate(_: int) -> Any:
        await require_slot()
        return wire.Answer()

    return DevicePlugin(GPUSHARE_MEMORY, "gpubus-gpushare.sock", counts, allocate)


@contextlib.asynccontextmanager
async def _or_abort(method: str, context: Context) -> AsyncIterator[None]:
    started = time.perf_counter()
    try:
        yield
    except (HandoverError, ReadError) as error:
        log.warning("refused a container: %s", error)
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"gpubus: {error}")
    finally:
        log.debug("%s took %.1f ms", method, 1000 * (time.perf_counter() - started))
