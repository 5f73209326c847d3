"""`gpubus doctor --smoke`, with the test in the place of the scheduler and the container runtime."""

import asyncio
import os
import sys

import pytest

from gpubus.client.discovery import Access
from gpubus.doctor import smoke
from tests.support.cluster import PODS, args, assignment, binding
from tests.support.manifests import pod
from tests.support.servers import until
from tests.support.service import node, service

LABELS = {"app.kubernetes.io/name": "gpubus", "app.kubernetes.io/component": "agent"}


class Driver:
    """As NVML in a container that was given these of the node's cards."""

    class NVMLError(Exception):
        pass

    def __init__(self, uuids, given):
        self.uuids, self.given = uuids, given
        self.nvmlDeviceGetCount = lambda: len(uuids)
        self.nvmlDeviceGetHandleByIndex = self.nvmlDeviceGetMinorNumber = int
        self.nvmlDeviceGetUUID = uuids.__getitem__

    def nvmlInit(self):
        if self.given is None:
            raise self.NVMLError("NVML Shared Library Not Found")

    def words_of(self, program):
        def device(path, flags):
            if self.uuids[int(path.removeprefix("/dev/nvidia"))] not in self.given:
                raise FileNotFoundError(path)
            return real(os.devnull, flags)

        real, names = os.open, {"__name__": "program"}
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "pynvml", self)
            exec(program, names)
            patch.setattr(os, "open", device)
            return names["report"]()


async def test_only_a_pod_that_opens_just_its_own_card_passes(plane, api, tmp_path, monkeypatch):
    nodes = [node("a", 8192, mode="observe"), node("b", 8192, 8192)]
    async with service(plane, api, nodes) as cluster:
        access = Access(cluster.server, plane.kubeconfig, tmp_path)
        uuids = [gpu["uuid"] for gpu in (await cluster.nodes())["b"]["gpus"]]

        async def trials():
            return [p for p in await cluster.items() if "smoke" in p["metadata"]["name"]]

        async def verdict(given):
            trying = asyncio.create_task(smoke.smoke(access, None))
            (trial,) = await until(trials)
            (container,) = trial["spec"]["containers"]
            assert (container["image"], trial["spec"]["imagePullSecrets"]) == ("none", secrets)
            assert (await cluster.verb("filter", args(trial, "b")))["NodeNames"] == ["b"]
            assert not (await cluster.verb("bind", binding(trial, "b"))).get("Error")
            name = trial["metadata"]["name"]
            (share,) = assignment(await cluster.pod(name))["containers"]["main"]
            words = Driver(uuids, given(share["uuid"])).words_of(container["command"][-1])
            state = {"terminated": {"exitCode": 0, "message": words}}
            ended = {"name": "main", "image": "none", "imageID": "", "ready": False, "restartCount": 0, "state": state}  # fmt: skip

            async def running():
                return (await cluster.pod(name))["status"]["phase"] == "Running"

            await until(running)
            status = {"phase": "Succeeded", "containerStatuses": [ended]}
            await api.call("PATCH", f"{PODS}/{name}/status", {"status": status})
            finding = await trying
            assert await trials() == []
            return f"{finding.level}: {finding.text}"

        assert "a is not a share node" in (await smoke.smoke(access, "a")).text
        await until(lambda: _taking_pods(cluster))
        assert "no pod of the chart's agent runs on b" in (await smoke.smoke(access, None)).text
        secrets = [{"name": "registry"}]
        agent = pod("agent", spec={"nodeName": "b", "imagePullSecrets": secrets})
        agent["metadata"]["labels"] = LABELS
        await cluster.create(agent)

        assert (await verdict(lambda own: [own])).startswith("ok: a pod on b opened GPU-")
        assert "sees no card (NVML Shared Library Not Found)" in await verdict(lambda _: None)
        assert "sees no card (no device opens)" in await verdict(lambda _: [])
        assert (await verdict(lambda _: uuids)).startswith("problem: ")
        assert (await verdict(lambda own: set(uuids) - {own})).startswith("problem: ")

        monkeypatch.setattr(smoke, "_WAIT_S", 1)
        assert "the pod got no booking" in (await smoke.smoke(access, "b")).text
        assert await trials() == []


async def _taking_pods(cluster):
    return not (await cluster.nodes())["b"]["refusal"]


@pytest.mark.parametrize("line", ["--smoke --preflight", "--node a", "--write-values v.yaml"])
async def test_flags_that_do_not_go_together(command, line):
    assert line.split()[0] in await command(f"doctor {line}", 2)
