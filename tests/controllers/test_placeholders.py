"""Placeholders and the ConfigMap that owns them, in a real API server."""

import json

import pytest

from consumers.controllers.placeholders import Placeholders
from pipeline.kube.client import ApiError
from pipeline.placeholders import PLACEHOLDER_LABEL, placeholder
from tests.support.cluster import PODS
from tests.support.compose import ROOT
from tests.support.growing import pools_in
from tests.support.manifests import pod
from tests.support.servers import until
from tests.support.service import service

OWNER = "/api/v1/namespaces/default/configmaps/gpubus-node-pools"
POOL = {"name": "t4", "gpus": [{"model": "Tesla T4"}]}
RECORD = "scale-up.gpubus.io/t4"


async def items(api):
    return json.loads(await api.call("GET", PODS))["items"]


async def test_they_have_an_owner_that_keeps_the_purchases(api, tmp_path):
    (pool,), keeper = pools_in(tmp_path, [POOL]), Placeholders(api, "default")
    await api.call("POST", PODS, placeholder("old", pool.name, pool.labels, ()))
    assert await keeper.read() == {}
    await keeper.keep({"old": pool, "new": pool})
    uid = json.loads(await api.call("GET", OWNER))["metadata"]["uid"]
    assert [p["metadata"]["ownerReferences"][0]["uid"] for p in await items(api)] == [uid, uid]
    await keeper.keep({"new": pool._replace(labels={"pool": "renamed"})})
    assert [p["spec"]["nodeSelector"] for p in await items(api)] == [{"pool": "renamed"}]

    sample = (ROOT / "tests/fixtures/purchases.json").read_text()
    notes = {RECORD: sample, f"{RECORD}-other": "no JSON"}
    await api.call("PATCH", OWNER, {"metadata": {"annotations": notes}})
    purchases = await keeper.read()
    assert {name: bool(each.given_up) for name, each in purchases.items()} == {"t4": True}
    await api.call("PATCH", OWNER, {"metadata": {"annotations": {RECORD: None}}})
    with pytest.raises(ApiError, match="409"):
        await keeper.write(purchases)

    await api.call("DELETE", OWNER)
    with pytest.raises(ApiError, match="404"):
        await keeper.read()


async def test_a_server_with_no_pools_removes_those_that_were_left(plane, api):
    lookalike = pod("mine")
    lookalike["metadata"]["labels"] = {PLACEHOLDER_LABEL: "t4"}
    await api.call("POST", PODS, lookalike)
    await api.call("POST", PODS, placeholder("orphan", "t4", {"pool": "t4"}, ()))

    async def swept():
        return [each["metadata"]["name"] for each in await items(api)] == ["mine"]

    async with service(plane, api, []):
        await until(swept)
