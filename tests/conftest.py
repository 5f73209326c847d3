"""Real components. One that cannot be installed or started fails the run; nothing is skipped."""

import asyncio
import contextlib
import uuid

import pytest
from aiokafka.admin import AIOKafkaAdminClient
from hypothesis import HealthCheck, settings

from gpubus.local import install
from gpubus.local.control_plane import ControlPlane
from pipeline.bus.settings import KafkaSettings
from pipeline.kube.client import KubeClient
from tests.support.command import Command
from tests.support.kafka import running_kafka

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with running_kafka(tmp_path_factory.mktemp("kafka")) as address:
        yield address


@pytest.fixture
def kafka_settings(kafka):
    """Topics of the test's own."""
    return KafkaSettings(address=kafka, topic_prefix=f"t{uuid.uuid4().hex[:8]}")


@pytest.fixture
async def admin(kafka_settings):
    client = AIOKafkaAdminClient(**kafka_settings.client_options())
    await client.start()
    yield client
    await client.close()


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    """etcd and an API server, with no scheduler and no controllers."""
    plane = ControlPlane(asyncio.run(install.kubernetes_bin()), tmp_path_factory.mktemp("plane"))
    with contextlib.ExitStack() as stack:
        stack.enter_context(plane.etcd())
        api_server = stack.enter_context(plane.api_server())
        asyncio.run(api_server.wait_until(plane.ready))
        yield plane


@pytest.fixture
async def api(plane):
    """A client of that API server. The test's pods and nodes are removed afterwards."""
    async with KubeClient.connect(plane.kubeconfig) as client:
        yield client
        now = {"gracePeriodSeconds": 0}
        await client.call("DELETE", "/api/v1/namespaces/default/pods", now, timeout_s=120)
        await client.call("DELETE", "/api/v1/nodes", now, timeout_s=120)


@pytest.fixture
async def namespace(api):
    """One of the test's own."""
    name = f"n{uuid.uuid4().hex[:8]}"
    await api.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    return name


@pytest.fixture
def command(monkeypatch, capsys, tmp_path, plane):
    """`gpubus`, with KUBECONFIG naming the session's API server."""
    return Command(monkeypatch, capsys, tmp_path, plane.kubeconfig)
