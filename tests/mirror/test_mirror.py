"""The mirror, between a view that the test drives and the real API server."""

import asyncio
import json
import logging

import pytest

from consumers.compat.crds import GROUP, definitions
from consumers.metrics import Metrics
from consumers.mirror import loop, rate_limit
from consumers.state.changes import Changes
from gpubus.local import install
from gpubus.local.custom_resources import DEFINITIONS, NAMESPACE, install_custom_resources
from pipeline.kube.client import ApiError
from tests.support.manifests import pod
from tests.support.servers import background, until
from tests.support.world import World

CUSTOM = f"/apis/{GROUP}/v1/namespaces/{NAMESPACE}"
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"
PATHS = {"nodes": f"{CUSTOM}/gpunodes", "pods": f"{CUSTOM}/gpupods", "leases": LEASES}


class Mirrored:
    def __init__(self, api):
        self.api, self.world = api, World()
        self.metrics = Metrics(self.world.view)

    def running(self):
        return background(loop.mirror(self.world.view, self.api, self.metrics, NAMESPACE))

    async def stored(self, kind):
        items = json.loads(await self.api.call("GET", PATHS[kind]))["items"]
        return {item["metadata"]["name"]: item for item in items}

    async def settled(self, kind, count):
        """Wait until there are so many, each with its status."""

        async def probe():
            found = await self.stored(kind)
            whole = kind == "leases" or all("status" in item for item in found.values())
            return [found] if whole and len(found) == count else None

        return (await until(probe))[0]

    async def shows(self, kind, name, holds):
        async def probe():
            item = (await self.stored(kind)).get(name)
            return item if item and holds(item) else None

        return await until(probe)

    @property
    def writes(self):
        return self.metrics.registry.get_sample_value(
            "gpubus_mirror_writes_total", {"result": "ok"}
        )

    def book(self, namespace, name):
        manifest = pod(name, mem=100)
        manifest["metadata"]["namespace"] = namespace
        self.world.schedule(manifest)


@pytest.fixture(scope="module")
def quick():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RETRY_S", "_LONGEST_RETRY_S", "_PERIOD_S", "_LEASE_CHECK_S"):
            patch.setattr(loop, name, 0.05)
        yield


@pytest.fixture
async def mirrored(plane, api, quick):
    await install_custom_resources(plane.kubeconfig)
    for path in PATHS.values():
        await api.call("DELETE", path)
    return Mirrored(api)


async def test_missing_definitions_are_one_warning_and_it_starts_when_they_come(
    plane, api, mirrored, caplog, monkeypatch
):
    refused, call = [], api.call

    async def counting(*arguments, **options):
        try:
            return await call(*arguments, **options)
        except ApiError as error:
            refused.append(error.status)
            raise

    async def removed():
        listed = json.loads(await call("GET", DEFINITIONS))["items"]
        return all(each["spec"]["group"] != GROUP for each in listed)

    for definition in definitions():
        await api.call("DELETE", f"{DEFINITIONS}/{definition['metadata']['name']}")
    await until(removed)
    monkeypatch.setattr(api, "call", counting)
    mirrored.world.add_node("a", 8192)
    async with mirrored.running():
        await until(lambda: refused.count(404) >= 3)
        (warning,) = [r.message for r in caplog.records if r.levelno >= logging.WARNING]
        assert "definitions or the namespace are missing; install them" in warning
        await install_custom_resources(plane.kubeconfig)
        assert list(await mirrored.settled("nodes", 1)) == ["a"]


async def test_kubectl_shows_live_state(plane, mirrored, tmp_path):
    world = mirrored.world
    world.add_node("a", 8192, 8192)
    async with mirrored.running():
        before = (await mirrored.settled("nodes", 1))["a"]
        lease = (await mirrored.settled("leases", 1))["a"]
        owner = {"apiVersion": f"{GROUP}/v1", "kind": "GpuNode", "name": "a", "uid": before["metadata"]["uid"]}  # fmt: skip
        assert (lease["metadata"]["ownerReferences"], lease["spec"]["holderIdentity"]) == (
            [owner],
            "a",
        )

        mirrored.book("default", "web")
        await mirrored.shows("nodes", "a", lambda item: item["spec"]["device_busy"] == ["a-0"])
        await mirrored.settled("pods", 1)
        command = [await install.kubernetes_bin() / "kubectl", f"--kubeconfig={plane.kubeconfig}", f"--cache-dir={tmp_path}"]  # fmt: skip
        kubectl = await asyncio.create_subprocess_exec(*command, "get", "gpunodes,gpupods", stdout=asyncio.subprocess.PIPE)  # fmt: skip
        rows = [row.split() for row in (await kubectl.communicate())[0].decode().splitlines()]
        assert rows[0] == [
            "NAME",
            "HEATH",
            "LASTHEALTHYTIME",
            "LASTTRANSITIONTIME",
            "MESSAGE",
            "AGE",
        ]
        assert rows[1][:3] == [f"gpunode.{GROUP}/a", "True", before["status"]["last_health_time"]]
        assert (rows[4][:4], len(rows[4])) == (
            [f"gpupod.{GROUP}/default-web", "default", "web", "a"],
            5,
        )

        world.wait(9)
        silent = await mirrored.shows(
            "nodes", "a", lambda item: item["status"]["health"] == "False"
        )
        assert silent["status"]["message"] == "GPU agent is silent"
        world.view.pod_gone("uid-web")
        world.view.node_gone("a")
        assert [await mirrored.settled(kind, 0) for kind in PATHS] == [{}, {}, {}]


async def test_a_new_leader_writes_only_what_differs_and_removes_what_is_stale(api, mirrored):
    world = mirrored.world
    for name in ("a", "b"):
        world.add_node(name, 8192)
    mirrored.book("a-b", "c")
    mirrored.book("a", "b-c")
    mirrored.book("default", "x" * 250)
    async with mirrored.running():
        pods = await mirrored.settled("pods", 3)
        await until(lambda: mirrored.writes == 2 * 3 + 3 * 2)
    assert {each["spec"]["pod_name"] for each in pods.values()} == {"c", "b-c", "x" * 250}

    world.view.pod_gone(f"uid-{'x' * 250}")
    world.view.node_gone("b")
    await api.call("PATCH", f"{PATHS['nodes']}/a", {"metadata": {"labels": {"team": "x"}}, "spec": {"device_models": None}})  # fmt: skip
    async with mirrored.running():
        assert await mirrored.settled("pods", 2) == {n: p for n, p in pods.items() if len(p["spec"]["pod_name"]) < 9}  # fmt: skip
        node = (await mirrored.settled("nodes", 1))["a"]
        assert (node["metadata"]["labels"], node["spec"]["device_models"]) == ({"team": "x"}, {"tesla t4": ["a-0"]})  # fmt: skip
        assert list(await mirrored.stored("leases")) == ["a"]
        await until(lambda: mirrored.writes == 12 + 4)

        # An object that was deleted behind its back is made again, and owns its Lease again.
        await api.call("DELETE", f"{PATHS['nodes']}/a")
        world.view.pod_gone("uid-c")
        world.view.pod_gone("uid-b-c")
        uid = (await mirrored.shows("nodes", "a", lambda item: "status" in item))["metadata"]["uid"]
        await mirrored.shows("leases", "a", lambda item: item["metadata"]["ownerReferences"][0]["uid"] == uid)  # fmt: skip


async def test_only_its_own_leases_are_written_and_only_live_nodes_renewed(api, mirrored):
    world, long_ago = mirrored.world, "2020-01-01T00:00:00.000000Z"
    lease = {
        "metadata": {"name": "taken"},
        "spec": {"holderIdentity": "taken", "renewTime": long_ago},
    }
    foreign = json.loads(await api.call("POST", LEASES, lease))
    for name in ("dying", "gpubus", "gpubus-scheduler", "taken"):
        world.add_node(name, 8192)
    async with mirrored.running():
        leases = await mirrored.settled("leases", 5)
    assert leases.keys() & world.agents.keys() == {"dying", "taken"}
    del leases["taken"]
    for name in leases:
        await api.call("PATCH", f"{LEASES}/{name}", {"spec": {"renewTime": long_ago}})
    world.wait(9, beating=["gpubus", "gpubus-scheduler", "taken"])
    async with mirrored.running():
        for name in leases.keys() - {"dying"}:
            await mirrored.shows("leases", name, lambda item: item["spec"]["renewTime"] != long_ago)
        assert (await mirrored.stored("leases"))["dying"]["spec"]["renewTime"] == long_ago
        for name in world.agents:
            world.view.node_gone(name)
        assert (await mirrored.settled("leases", 1))["taken"]["metadata"] == foreign["metadata"]


@pytest.mark.parametrize(("pods_a_turn", "rate"), [(0, 25), (10, 4)], ids=["calm", "a rush"])
async def test_writes_keep_to_their_rate(monkeypatch, pods_a_turn, rate):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        async def sleep(self, seconds):
            self.now += seconds

    clock, changes, turns = Clock(), Changes(), []
    monkeypatch.setattr(rate_limit, "time", clock)
    monkeypatch.setattr(rate_limit, "asyncio", clock)
    limit = rate_limit.RateLimiter(changes)
    for turn in range(300):
        changes.pods.update(f"{turn}-{number}" for number in range(pods_a_turn))
        await limit.turn()
        turns.append(clock.now)
    assert (turns[49], turns[50] > 0) == (0, True)
    assert turns[299] - turns[199] == pytest.approx(100 / rate)
