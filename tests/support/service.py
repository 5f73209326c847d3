"""The production server and simulated nodes inside the test's own event loop."""

import contextlib

from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.local.process import HOST, free_port
from gpubus.server import ServerSettings, serve
from gpubus.sim.fleet import run_fleet
from pipeline.bus.memory import MemoryBus
from tests.support.cluster import Cluster
from tests.support.servers import background


def node(name, *sizes, **fields):
    gpus = tuple(GpuSpec(model="Test GPU", memory_mib=size, reserved_mib=0) for size in sizes)
    return NodeSpec(name=name, gpus=gpus, **fields)


@contextlib.asynccontextmanager
async def service(plane, api, nodes, *, kubeconfig=None, **settings):
    """`kubeconfig` is the server's own way to the API server."""
    bus, port = MemoryBus(), free_port()
    settings.setdefault("election", None)  # No other server could read this bus.
    settings = ServerSettings(kubeconfig=kubeconfig or plane.kubeconfig, port=port, **settings)
    async with (
        background(run_fleet(nodes, plane.kubeconfig, bus, free_port())),
        background(serve(settings, bus)),
    ):
        cluster = Cluster(api, f"http://{HOST}:{port}")
        cluster.bus = bus
        await cluster.until_alive({spec.name for spec in nodes})
        yield cluster
