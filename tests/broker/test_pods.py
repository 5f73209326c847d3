"""A broker's pod on a node that has died. No kubelet runs here, so no pod ever stops."""

import time

from gpubus.broker import pods
from tests.support.manifests import pod


async def test_only_a_broker_long_past_its_grace_period_is_removed(api, namespace, monkeypatch):
    path, release = f"/api/v1/namespaces/{namespace}/pods", pods.ReleasePods(api, namespace)
    for name, component in {"lost": "broker", "next": "broker", "agent": "agent"}.items():
        manifest = pod(name, spec={"nodeName": "dead"})
        labels = {"app.kubernetes.io/name": "gpubus", "app.kubernetes.io/component": component}
        manifest["metadata"] |= {"namespace": namespace, "labels": labels}
        await api.call("POST", path, manifest)
    for name in ("lost", "agent"):
        await api.call("DELETE", f"{path}/{name}")

    async def left():
        await release.remove_lost_broker()
        return [each.metadata.name for each in await release.list("broker,agent")]

    assert await left() == ["agent", "lost", "next"]
    later = time.time() + 100
    monkeypatch.setattr(pods.time, "time", lambda: later)
    assert await left() == ["agent", "next"]
    await api.call("DELETE", path, {"gracePeriodSeconds": 0})  # Or `doctor` would find them.
