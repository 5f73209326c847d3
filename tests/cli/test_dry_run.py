"""An API server that gives no verdict is not taken to accept a pod, or to refuse it."""

import asyncio

import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpubus.cli import dry_run
from gpubus.client.discovery import Access
from gpubus.inputs.workloads import load_manifests
from tests.support.manifests import pod


async def test_failures_and_silence(tmp_path, monkeypatch):
    asked, replies = [], {"down-": "failed calling webhook", "odd-": "it denied the request"}

    async def answer(request):
        asked.append(request.query["dryRun"])
        if text := replies.get((await request.json())["metadata"]["generateName"]):
            return web.json_response({"message": text}, status=500)
        return await asyncio.Future()

    async def tried(*names):
        (tmp_path / "m.yaml").write_text(yaml.safe_dump_all(pod(name, gpu=1) for name in names))
        given = load_manifests([tmp_path / "m.yaml"], 10)
        found = await dry_run.dry_runs(Access(None, tmp_path / "config", tmp_path), given)
        return [(each.stored, each.refused, each.unjudged) for each in found]

    routes = web.Application()
    routes.router.add_post("/api/v1/namespaces/default/pods", answer)
    async with TestServer(routes) as server:
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        assert await tried("down", "odd") == [
            (None, None, "the API server answered 500: failed calling webhook"),
            (None, "it denied the request", None),
        ]
        assert asked == ["All", "All"]
        monkeypatch.setattr(dry_run, "_MOST_S", 0.1)
        assert await tried("silent") == [(None, None, "they took over 0.1 s")]
