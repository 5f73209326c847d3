"""A test's handle on a live cluster: the real API server, and a gpubus server."""

import asyncio
import json
import re

import aiohttp

from benchmarks.audit import audit
from tests.support.servers import until

PODS = "/api/v1/namespaces/default/pods"


class Cluster:
    def __init__(self, api, server):
        self.api, self.server = api, server

    async def create(self, *manifests):
        calls = (self.api.call("POST", PODS, manifest, timeout_s=60) for manifest in manifests)
        return [json.loads(body) for body in await asyncio.gather(*calls)]

    async def items(self, path=PODS):
        return json.loads(await self.api.call("GET", path))["items"]

    async def pod(self, name):
        return json.loads(await self.api.call("GET", f"{PODS}/{name}"))

    async def delete(self, name, **options):
        await self.api.call("DELETE", f"{PODS}/{name}", options)

    async def node_of(self, name):
        return (await self.pod(name))["spec"].get("nodeName")

    async def bound(self, name):
        """Wait for the bind. Returns each container's (card index, MiB) pairs."""
        await until(lambda: self.node_of(name))
        shares = assignment(await self.pod(name))["containers"].items()
        return {key: [(s["index"], s["memory_mib"]) for s in each] for key, each in shares}

    async def refused(self, name, phrase, *, bound=False):
        """Wait until the pod's events give this reason."""

        async def told():
            assert bool(await self.node_of(name)) == bound
            path = f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.name%3D{name}"
            return any(phrase in event["message"] for event in await self.items(path))

        await until(told)

    async def settled(self, count):
        """Wait until so many pods are each bound or turned away. Returns the audit."""

        async def decided():
            pods = await self.items()
            done = all(p["spec"].get("nodeName") or p["status"].get("conditions") for p in pods)
            if len(pods) == count and done:
                result = audit(await self.items("/api/v1/nodes"), pods)
                assert result.over_booked + result.wrong_bookings == []
                return None if result.would_fit else result
            return None

        return await until(decided, every=0.5)

    async def http(self, path, body=None, **options):
        """The status and body of a call to the server, or (None, "") if it does not answer."""
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        method, timeout = "GET" if body is None else "POST", aiohttp.ClientTimeout(total=30)
        try:
            async with aiohttp.request(
                method, self.server + path, data=data, timeout=timeout, **options
            ) as reply:
                return reply.status, await reply.text()
        except aiohttp.ClientConnectionError:
            return None, ""

    async def verb(self, name, body):
        status, text = await self.http(f"/{name}", body)
        assert status == 200, text
        return json.loads(text)

    async def nodes(self):
        status, text = await self.http("/v1/nodes")
        return {node["name"]: node for node in json.loads(text)["items"]} if status == 200 else {}

    async def alive(self):
        return {name for name, node in (await self.nodes()).items() if node["alive"]}

    async def until_alive(self, names):
        async def matches():
            return await self.alive() == set(names)

        await until(matches)

    async def booked(self, node):
        return [gpu["booked_mib"] for gpu in (await self.nodes())[node]["gpus"]]

    async def until_booked(self, node, sizes):
        async def matches():
            return await self.booked(node) == sizes

        await until(matches)

    async def metric(self, name):
        """The sum of the series whose name and labels start so."""
        _, text = await self.http("/metrics")
        return sum(map(float, re.findall(rf"^gpubus_{re.escape(name)}\S* (\S+)$", text, re.M)))


def assignment(pod):
    return json.loads(pod["metadata"]["annotations"]["gpubus.io/assignment"])


def args(created, *names):
    return {"Pod": created, "Nodes": None, "NodeNames": list(names)}


def binding(created, node_name):
    name, uid = created["metadata"]["name"], created["metadata"]["uid"]
    return {"PodName": name, "PodNamespace": "default", "PodUID": uid, "Node": node_name}
