"""Each module gets its own `gpubus up`, from its `NODES` and `FLAGS`."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from benchmarks.launch import launched_stack
from pipeline.kube.client import KubeClient
from tests.support.cluster import PODS, Cluster
from tests.support.servers import until


@pytest.fixture(scope="module")
def stack(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    (folder / "nodes.yaml").write_text(yaml.safe_dump({"nodes": request.module.NODES}))
    flags = getattr(request.module, "FLAGS", ())
    with launched_stack(folder, f"--nodes={folder / 'nodes.yaml'}", *flags) as launched:
        yield launched


@pytest.fixture
async def cluster(stack):
    async with KubeClient.connect(Path(stack.info.kubeconfig)) as api:
        cluster = Cluster(api, stack.info.server)
        yield cluster
        await api.call("DELETE", PODS, {"gracePeriodSeconds": 0}, timeout_s=120)
        await api.call("DELETE", "/api/v1/namespaces/default/events", timeout_s=120)

        async def forgotten():
            return (await cluster.http("/v1/pods"))[1] == '{"items":[]}'

        await until(forgotten)  # Or the next test could meet this one's bookings.


@pytest.fixture
def gpubus(stack):
    """Runs the command against the stack, and returns what it printed."""

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "gpubus", *arguments, f"--dir={stack.folder}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    return run
