"""The rig as a cluster whose real controllers and kubelet start a chart's pods."""

import asyncio
import contextlib
from pathlib import Path

import pytest

from pipeline.kube.client import ApiError
from pipeline.kube.webhooks import REGISTRATION
from tests.chart.helm import HelmError
from tests.kubelet.chart.release import APPS, CLASSES, CORE, NAMESPACE, VOLUMES, Release
from tests.kubelet.rig.agent import NODE
from tests.kubelet.rig.images import chart_images
from tests.kubelet.rig.network import services
from tests.support.servers import until

_RUNTIMES = "/apis/node.k8s.io/v1/runtimeclasses"


@contextlib.contextmanager
def cluster_for_charts(rig):
    with contextlib.ExitStack() as stack:
        stack.enter_context(rig.plane.controllers())
        stack.enter_context(rig.plane.default_scheduler())
        stack.enter_context(services(rig.plane.kubeconfig, NAMESPACE))
        yield


@contextlib.contextmanager
def one_release(rig):
    """A handle on a release that has yet to be installed. Afterwards the rig is as it was."""
    release = Release(rig)
    asyncio.run(_prepare(release))
    try:
        yield release
    finally:
        asyncio.run(_clear(release))


async def _prepare(release):
    """As the GPU Operator leaves a cluster."""
    rig = release.rig
    images = await chart_images(release.logs, rig.plane.port, Path(rig.mps.control))
    rig.runtime.launcher = images.launch
    await release.call("POST", _RUNTIMES, {"metadata": {"name": "nvidia"}, "handler": "nvidia"})
    labels = {"metadata": {"labels": {"nvidia.com/gpu.present": "true"}}}
    await release.call("PATCH", f"/api/v1/nodes/{NODE}", labels)


async def _clear(release):
    with contextlib.suppress(HelmError):
        await release.helm("uninstall")
    release.rig.runtime.run_nothing()
    for path in (f"{CORE}/persistentvolumeclaims", f"{CORE}/configmaps", VOLUMES, CLASSES, _RUNTIMES):  # fmt: skip
        await release.call("DELETE", path)

    async def nothing_left():
        owners = await release.call("GET", f"{APPS}/replicasets")
        pods = await release.call("DELETE", f"{CORE}/pods", {"gracePeriodSeconds": 0})
        claims = await release.call("GET", f"{CORE}/persistentvolumeclaims")
        return not (owners["items"] or pods["items"] or claims["items"])

    await until(nothing_left)
    offered = dict.fromkeys(["aliyun.com/gpu-mem", "aliyun.com/gpu-count"])
    status = {"status": {"capacity": offered, "allocatable": offered}}
    await release.call("PATCH", f"/api/v1/nodes/{NODE}/status", status)
    with pytest.raises(ApiError, match="404"):  # It fails closed, so it must not stay behind.
        await release.call("GET", REGISTRATION)
