"""The plugin's socket, with a stand-in for the kubelet's registration service."""

import contextlib
import socket
import tempfile
from pathlib import Path

import grpc
import pytest

from agents.errors import ReadError
from agents.plugin import registration
from agents.plugin.desk import SOCKET_NAME, Desk
from agents.plugin.holder import Holder
from agents.plugin.registration import refuse_other_plugins
from agents.plugin.wire import SERVICE, wire
from pipeline.errors import GpubusError
from tests.agents.test_handover import CARDS
from tests.support.scripted_node import Node
from tests.support.servers import background, until


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr(registration, "_RECHECK_S", 0.2)
    with tempfile.TemporaryDirectory() as name:  # A socket's path must be short.
        yield Path(name)


def plugin(folder):
    return Holder(folder, Desk(Node(folder, CARDS[:1]).plugin, 3).ask)


@contextlib.contextmanager
def listening(path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        yield


async def test_it_registers_until_the_kubelet_watches_and_only_then_vouches_for_the_node(folder):
    requests, own = [], Desk(Node(folder, CARDS[:1]).plugin, 3)

    async def register(request, context):
        requests.append(wire.RegisterRequest.FromString(request))
        return b""

    methods = {"Register": grpc.unary_unary_rpc_method_handler(register)}
    handler = grpc.method_handlers_generic_handler("v1beta1.Registration", methods)
    kubelet = grpc.aio.server(handlers=[handler])
    async with background(Holder(folder, own.ask).run()):
        await until((folder / SOCKET_NAME).exists)
        kubelet.add_insecure_port(f"unix:{folder}/kubelet.sock")
        await kubelet.start()
        await until(lambda: len(requests) > 1)
        assert requests[0].options.pre_start_required
        with pytest.raises(ReadError, match="has not connected"):
            own.require()
        async with grpc.aio.insecure_channel(f"unix:{folder / requests[0].endpoint}") as channel:
            stream = channel.unary_stream(f"/{SERVICE}/ListAndWatch")(b"", timeout=60)
            assert len(wire.DeviceList.FromString(await stream.read()).devices) == 3
            await until(lambda: own.watched)
            own.require()
        await until(lambda: not own.watched)
    await kubelet.stop(None)


async def test_a_dead_rival_is_ignored_and_one_that_comes_later_ends_the_agent(folder):
    with listening(folder / "nvidia-gpu.sock"):
        pass
    refuse_other_plugins(folder)
    with pytest.raises(GpubusError, match=r"aliyungpushare\.sock; remove it"):  # noqa: PT012
        async with background(plugin(folder).run()) as task:
            await until((folder / SOCKET_NAME).exists)
            with listening(folder / "aliyungpushare.sock"):
                await until(task.done)


async def test_a_second_agent_or_a_missing_folder_is_refused(folder):
    with (
        listening(folder / SOCKET_NAME),
        pytest.raises(GpubusError, match="one on each node"),
    ):
        await plugin(folder).run()
    with pytest.raises(GpubusError, match="--kubelet-dir"):
        await plugin(folder / "missing").run()
