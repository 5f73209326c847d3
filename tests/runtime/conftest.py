"""One node and one install for all the tests. They run inside the sandbox; see __main__.py."""

import asyncio
import contextlib

import pytest

from tests.kubelet.chart.release import NAMESPACE
from tests.kubelet.rig import sandbox
from tests.kubelet.rig.agent import NODE
from tests.kubelet.rig.network import HOSTS, services
from tests.kubelet.rig.node import running_rig
from tests.runtime.rig import machine
from tests.runtime.rig.cluster import Installed
from tests.runtime.rig.containerd import Containerd
from tests.support.cluster import PODS
from tests.support.servers import until


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    runtime = Containerd()
    asyncio.run(machine.set_up())
    asyncio.run(runtime.prepare())
    with contextlib.ExitStack() as stack:
        rig = stack.enter_context(running_rig(tmp_path_factory.mktemp("rig"), runtime))
        stack.enter_context(rig.plane.controllers())
        stack.enter_context(rig.plane.default_scheduler())
        stack.enter_context(services(rig.plane.kubeconfig, NAMESPACE))
        sandbox.mount("--bind", HOSTS, "/etc/hosts")
        installed = Installed(rig)
        asyncio.run(_install(installed))
        yield installed


@pytest.fixture
async def cluster(installed):
    yield installed
    print(await installed.describe())  # Shown if the test has failed.
    await installed.call("DELETE", PODS, {}, timeout_s=120)

    async def gone():
        return not (await installed.call("GET", PODS))["items"]

    await until(gone)


async def _install(installed):
    runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    await installed.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
    await installed.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
    labels = {"metadata": {"labels": {"nvidia.com/gpu.present": "true"}}}
    await installed.call("PATCH", f"/api/v1/nodes/{NODE}", labels)
    try:
        await installed.apply()
        await installed.until_rolled_out()
    except Exception:
        print(await installed.describe())
        raise
