"""The yardstick for throughput: an extender on the same libraries that decides nothing."""

import argparse
import asyncio
from pathlib import Path

import uvloop
from aiohttp import web
from msgspec import Struct

from gpubus.local.process import HOST
from pipeline.events import decode, encode
from pipeline.http import listening
from pipeline.kube.client import KubeClient, pod_path


class _Args(Struct, rename="pascal"):
    node_names: list[str]


async def serve(kubeconfig: Path, port: int) -> None:
    async def passed(request: web.Request) -> web.Response:
        return web.Response(body=encode(decode(await request.read(), _Args)))

    async def scored(request: web.Request) -> web.Response:
        first = decode(await request.read(), _Args).node_names[0]
        return web.Response(body=encode([{"Host": first, "Score": 0}]))

    async def bound(request: web.Request) -> web.Response:
        args = decode(await request.read(), dict[str, str])
        metadata = {"name": args["PodName"], "uid": args["PodUID"]}
        path = pod_path(args["PodNamespace"], args["PodName"]) + "/binding"
        await client.call("POST", path, {"metadata": metadata, "target": {"name": args["Node"]}})
        return web.Response(body=b"{}")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    app = web.Application()
    verbs = {"/filter": passed, "/prioritize": scored, "/bind": bound}
    app.add_routes([*(web.post(*verb) for verb in verbs.items()), web.get("/readyz", ready)])
    async with KubeClient.connect(kubeconfig) as client, listening(app, HOST, port):
        await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kubeconfig", type=Path, required=True)
    parser.add_argument("--port", type=int, required=True)
    uvloop.run(serve(**vars(parser.parse_args())))
