"""List, watch and credentials, against a real API server."""

import asyncio
import shutil

import pytest
import yaml
from aiohttp import web

from consumers.state.breaks import Breaks
from pipeline.kube import watch
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.credentials import in_cluster_credentials
from pipeline.kube.objects import Pod
from tests.support.cluster import PODS, Cluster
from tests.support.manifests import pod
from tests.support.proxy import proxied_api
from tests.support.servers import background, until


class Mirror:
    def __init__(self):
        self.pods, self.lists = {}, 0

    def seen(self, item):
        self.pods[item.metadata.uid] = item

    def gone(self, item):
        del self.pods[item.metadata.uid]

    def listed(self, uids, started_at):
        self.pods = {uid: self.pods[uid] for uid in uids}
        self.lists += 1

    def names(self):
        return {item.metadata.name for item in self.pods.values()}


async def test_pages_then_changes_then_bookmarks_need_one_list(api, monkeypatch):
    monkeypatch.setattr(watch, "_PAGE", 2)
    monkeypatch.setattr(watch, "_WATCH_S", 3)  # A bookmark comes shortly before a watch ends.
    cluster, mirror = Cluster(api, None), Mirror()
    await cluster.create(*(pod(name) for name in "abcde"))
    async with background(watch.Watcher(api, PODS, Pod, mirror).run()):
        await until(lambda: mirror.lists)
        assert mirror.names() == set("abcde")
        await cluster.delete("a")
        await asyncio.sleep(7)
        await cluster.create(pod("f", annotations={"large": "x" * 200_000}))
        await until(lambda: mirror.names() == set("bcdef"))
    assert mirror.lists == 1


async def test_an_expired_watch_lists_again_and_finds_what_it_missed(plane, api, tmp_path):
    cluster, mirror = Cluster(api, None), Mirror()
    await cluster.create(pod("a"), pod("b"))
    deleted, breaks = asyncio.Event(), Breaks()

    async def expire_the_first_watch(request, forward):
        if request.query.get("watch") and mirror.lists == 1:
            await deleted.wait()
            status = {"kind": "Status", "code": 410, "message": "too old resource version"}
            return web.json_response({"type": "ERROR", "object": status})
        return await forward()

    async with (
        proxied_api(plane, tmp_path) as proxy,
        KubeClient.connect(proxy.kubeconfig) as client,
    ):
        proxy.intercept = expire_the_first_watch
        async with background(watch.Watcher(client, PODS, Pod, mirror, breaks=breaks).run()):
            await until(lambda: mirror.lists)
            await cluster.delete("a")
            deleted.set()
            await until(lambda: mirror.names() == {"b"})
            assert mirror.lists == 2
            await until(lambda: proxy.streams)
            proxy.cut_streams()
            await cluster.create(pod("c"))
            await until(lambda: mirror.names() == {"b", "c"})
    assert mirror.lists == 2
    assert (len(breaks.gaps), breaks.since) == (1, None)  # The watch that resumed left no gap.


async def test_a_namesake_is_not_the_pod(api):
    (created,) = await Cluster(api, None).create(pod("a"))
    assert (await api.read_pod("default", "a", created["metadata"]["uid"])).key == "default/a"
    assert await api.read_pod("default", "a", "another-uid") is None
    assert await api.read_pod("default", "b", "any") is None


async def test_a_refusal_carries_its_status_and_message(api):
    with pytest.raises(ApiError, match="containers: Required value") as caught:
        await api.call("POST", PODS, {"metadata": {"name": "a"}})
    assert caught.value.status == 422


async def test_a_mounted_service_account(plane, tmp_path, monkeypatch):
    token = yaml.safe_load(plane.kubeconfig.read_text())["users"][0]["user"]["token"]
    (tmp_path / "token").write_text(token + "\n")
    shutil.copy(plane.cert_file, tmp_path / "ca.crt")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    client = KubeClient(in_cluster_credentials(tmp_path))
    try:
        assert b"PodList" in await client.call("GET", PODS)
    finally:
        await client.aclose()
