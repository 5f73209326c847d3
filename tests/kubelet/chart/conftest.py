"""`helm install` on the rig."""

import asyncio

import pytest

from tests.kubelet.chart.cluster import cluster_for_charts, one_release
from tests.kubelet.chart.release import VALUES


@pytest.fixture(scope="module")
def release(rig):
    with cluster_for_charts(rig), one_release(rig) as release:
        asyncio.run(_install(release))
        yield release


@pytest.fixture(autouse=True)
async def _no_call_is_forbidden(release):
    """A write that fails is often only logged, so this reads the API server's audit log."""
    yield
    print(await release.describe())  # Shown if the test has failed.
    assert release.rig.plane.calls("forbid") <= release.excused


async def _install(release):
    await release.add_storage()
    await release.helm("install", "--create-namespace", values=VALUES)
    try:
        await release.until_rolled_out()
    except Exception:
        print(await release.describe())
        raise
