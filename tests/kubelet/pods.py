"""Plays the scheduler's part, and compares what reached the runtime with what was booked."""

import asyncio
import random
import re

from agents.plugin.answer import STAMP
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment, Share
from tests.kubelet.rig.agent import NODE, cards
from tests.support.cluster import PODS, Cluster, assignment
from tests.support.servers import until

UUIDS = [card.uuid for card in cards(64)]


def booking(**containers):
    """Each container's (card index, MiB) or (card index, MiB, cores)."""
    shares = {
        name: (Share(UUIDS[index], index, mib, *(cores or [0])),)
        for name, (index, mib, *cores) in containers.items()
    }
    return {ASSIGNMENT_ANNOTATION: Assignment(version=1, containers=shares).to_json()}


def refusal(pod):
    """Why the kubelet will not start the pod, if it has said so."""
    status = pod["status"]
    if status["phase"] == "Failed":
        return status.get("message", "failed")
    states = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    messages = (each["state"].get("waiting", {}).get("message", "") for each in states)
    return next((message for message in messages if "gpubus:" in message), None)


class Pods(Cluster):
    def __init__(self, api, runtime):
        super().__init__(api, None)
        self.runtime = runtime
        runtime.created.clear()

    async def bind(self, name, annotations=None):
        metadata = {"name": name, "annotations": annotations or {}}
        body = {"metadata": metadata, "target": {"name": NODE}}
        await self.api.call("POST", f"{PODS}/{name}/binding", body)

    async def bind_shuffled(self, bookings):
        names = list(bookings)
        random.Random(1).shuffle(names)
        await asyncio.gather(*(self.bind(name, bookings[name]) for name in names))

    async def run(self, manifest, annotations=None):
        """Returns the refusal, or None once the pod runs."""
        name = manifest["metadata"]["name"]
        await self.create(manifest)
        if "nodeName" not in manifest["spec"]:
            await self.bind(name, annotations)
        return refusal((await self.decided())[name])

    async def decided(self):
        """Waits until each bound pod has run or is refused."""

        async def probe():
            pods = {p["metadata"]["name"]: p for p in await self.items() if "nodeName" in p["spec"]}
            done = all(p["status"]["phase"] != "Pending" or refusal(p) for p in pods.values())
            return pods if done else None

        return await until(probe, every=0.3)

    async def running(self):
        """Waits until each pod has run or has failed, whatever it waits for meanwhile."""

        async def probe():
            pods = {each["metadata"]["name"]: each for each in await self.items()}
            return all(each["status"]["phase"] != "Pending" for each in pods.values()) and pods

        return await until(probe, every=0.3)

    async def starts(self, name):
        uid = (await self.pod(name))["metadata"]["uid"]
        return [created for created in self.runtime.created if created.pod_uid == uid]

    def audit(self, pods):
        """The containers that got their own card and limit, and those that got anything else."""
        by_uid = {pod["metadata"]["uid"]: pod for pod in pods.values()}
        right, wrong = set(), set()
        for created in self.runtime.created:
            if created.namespace != "default":
                continue
            pod = by_uid[created.pod_uid]
            expected = {}
            for share in assignment(pod)["containers"].get(created.container, ()):
                expected = {
                    STAMP: f"{created.pod_uid}/{created.container}",
                    "devices": share["uuid"],
                    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"{share['uuid']}={share['memory_mib']}M",
                }
            names = re.compile(rf"{STAMP}|CUDA_MPS_PINNED.*")
            got = {key: value for key, value in created.env.items() if names.fullmatch(key)}
            got |= {"devices": created.devices} if created.devices else {}
            if got != expected:
                wrong.add((pod["metadata"]["name"], created.container))
            elif expected:
                right.add((pod["metadata"]["name"], created.container))
        return right, wrong

    async def delete_all(self):
        """Gracefully, so that the kubelet has finished with them when they are gone."""
        await self.api.call("DELETE", PODS, {"gracePeriodSeconds": 1}, timeout_s=120)

        async def gone():
            return not await self.items()

        await until(gone, every=0.3)
