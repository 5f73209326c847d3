"""Keeps the plugin served and registered, through restarts of the kubelet."""

import asyncio
import contextlib
import logging
import socket
import time
from pathlib import Path

import grpc

from agents.errors import ReadError
from agents.kubelet import KubeletChannel
from agents.plugin.service import DevicePlugin
from agents.plugin.wire import REGISTER, VERSION, wire
from pipeline.errors import GpubusError
from pipeline.tasks import Outage

log = logging.getLogger(__name__)

_OTHER_PLUGINS = (
    "nvidia.sock",
    "nvidia-gpu*.sock",
    "nvidia-mig*.sock",
    "nvidiaGPU*.sock",
    "aliyungpu*",
)
"""The sockets of NVIDIA's plugin, whose name HAMi shares, of GKE's and of gpushare's."""
# A restarted kubelet rejects waiting pods unless the plugin is back within about a second.
_POLL_S = 0.1
_RECHECK_S = 5.0
_GRACE_S = 2.0
"""How long a call in flight gets to finish, since cutting it off would fail its pod."""
_CALLS_AT_ONCE = 1024


def refuse_other_plugins(folder: Path) -> None:
    """Two plugins would give out the same cards. A socket that nobody answers is a leftover."""
    for path in (path for pattern in _OTHER_PLUGINS for path in folder.glob(pattern)):
        if answers(path):
            raise GpubusError(
                f"another GPU device plugin is running at {path}; remove it from this node, "
                "or start the agent with --mode observe"
            )


async def keep_refusing_other_plugins(folder: Path) -> None:
    while True:
        await asyncio.sleep(_RECHECK_S)
        refuse_other_plugins(folder)


class Registration:
    def __init__(self, folder: Path, service: DevicePlugin) -> None:
        self._folder = folder
        self._socket = folder / service.socket_name
        self._kubelet = folder / "kubelet.sock"
        self._service = service
        self._outage = Outage(log, "the device plugin is not registered")

    async def run(self) -> None:
        while True:
            refuse_other_plugins(self._folder)
            if answers(self._socket):
                raise GpubusError(f"another agent is serving {self._socket}; run one on each node")
            server = grpc.aio.server(
                handlers=[self._service.handler()], maximum_concurrent_rpcs=_CALLS_AT_ONCE
            )
            try:
                server.add_insecure_port(f"unix:{self._socket}")
            except RuntimeError as error:
                raise GpubusError(
                    f"cannot listen on {self._socket}; mount its folder writable, "
                    "or correct --device-plugin-dir or --kubelet-dir"
                ) from error
            try:
                await server.start()
                await self._stay_registered()
            finally:
                self._service.end_streams()
                await server.stop(_GRACE_S)

    async def _stay_registered(self) -> None:
        """Returns once our socket is gone: a kubelet that starts deletes them all."""
        own, registered_with, recheck_at = _identity(self._socket), None, 0.0
        while own is not None and _identity(self._socket) == own:
            kubelet = _identity(self._kubelet)
            if time.monotonic() >= recheck_at:
                recheck_at = time.monotonic() + _RECHECK_S
                refuse_other_plugins(self._folder)
                if not self._service.watched:
                    registered_with = None
            if kubelet is not None and kubelet != registered_with and await self._register():
                registered_with, recheck_at = kubelet, time.monotonic() + _RECHECK_S
            await asyncio.sleep(_POLL_S)

    async def _register(self) -> bool:
        service = self._service
        request = wire.RegisterRequest(
            version=VERSION,
            endpoint=service.socket_name,
            resource_name=service.resource,
            options=service.options,
        )
        try:
            async with contextlib.aclosing(KubeletChannel(self._kubelet)) as kubelet:
                await kubelet.call(REGISTER, request.SerializeToString())
        except ReadError as error:
            self._outage.failed(str(error))
            return False
        self._outage.over()
        log.info("registered %s with the kubelet", service.resource)
        return True


def _identity(path: Path) -> tuple[int, int] | None:
    """The inode and the time, since a recreated file may get the same inode."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:  # It listens, and its queue is full.
            return True
        except OSError:
            return False
    return True
