"""No claim takes a pod past a limit. tests/e2e/test_dra_nodes.py has the API server's part."""

import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from consumers.extender import admission, claims, owners
from consumers.metrics import Metrics
from pipeline.claims import DRA, DRIVER
from pipeline.routing import ROUTING_LABEL, RoutingSettings
from pipeline.routing.people import SharedAccounts
from tests.extender.test_people import Webhook, owned
from tests.state.test_claimed import CLASSES, MINE, ONE, dra_node, publish
from tests.support.manifests import pod
from tests.support.quotas import team, typed
from tests.support.world import World

HERE = f"{DRA}/namespaces/default"
NAMED = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "t"}]}
CARD, NIC = {"exactly": ONE}, {"exactly": {"deviceClassName": "nic"}}


class Site(Webhook):
    def offers(self, request):
        """As both the claim and the template `t`."""
        self.stored[f"{HERE}/resourceclaims/t"] = made = {"spec": {"devices": {"requests": [request]}}}  # fmt: skip
        self.stored[f"{HERE}/resourceclaimtemplates/t"] = {"spec": made}

    async def refusal(self, manifest, path="/left-out"):
        reply = await self.http.post(f"/admit{path}", json={"request": {"uid": "u", "object": manifest}})  # fmt: skip
        response = (await reply.json())["response"]
        return "" if response["allowed"] else response["status"]["message"]

    async def create(self, manifest):
        manifest = await self.admit("ada", manifest, "/left-out")
        self.stored["/api/v1/namespaces/default/pods/p"] = manifest

    async def claim_refusal(self, request, name=None):
        """Of a claim that is made for the pod p, unless it has a name."""
        owner = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "uid": "uid-p"}}
        entry = {"annotations": {"resource.kubernetes.io/pod-claim-name": "gpu"}}
        made = {"kind": "ResourceClaim", "spec": {"devices": {"requests": [request]}}}
        made["metadata"] = {"name": name} if name else entry
        return await self.refusal(owned(made, None if name else owner), "/workloads")


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    for module, name in ((admission, "_FOLLOW_S"), (owners, "_READ_S"), (claims, "_READ_S")):
        monkeypatch.setattr(module, name, 3600)


@contextlib.asynccontextmanager
async def serving(limited="default", served=True, **settings):
    site, world, app = Site(), World(), web.Application()
    if served:
        dra_node(world)
    publish(world)
    world.view.dra.classes |= CLASSES
    world.view.quota_seen(*typed(team("t", limited, limit={"*": 2})))
    site.stored["/api/v1/namespaces"] = {"metadata": {}, "items": [{"metadata": {}}]}
    parts = Metrics(world.view), (), site, None, *[lambda _: False] * 2, SharedAccounts()
    reader = claims.ClaimReader(site, world.view)
    app.add_routes(admission.admission_routes(RoutingSettings(**settings), *parts, claims=reader))
    async with TestClient(TestServer(app)) as site.http:
        yield site


ESCAPES = {
    "a name": (NAMED, CARD, {}, "use a ResourceClaimTemplate"),
    "all": (MINE, {"exactly": ONE | {"allocationMode": "All"}}, {}, "`exactly` with a count"),
    "alternatives": (MINE, {"firstAvailable": [ONE]}, {}, "`exactly` with a count"),
    "MIG": (MINE, {"exactly": {"deviceClassName": "mig.nvidia.com"}}, {}, "nvidia.com/gpumem"),
    "too many": (
        {"resourceClaims": [{"name": f"c{n}", "resourceClaimName": "t"} for n in range(33)]},
        CARD,
        {},
        "give it fewer",
    ),
    "beside a share": (MINE, CARD, {"mem": 1}, "one of the two ways"),
}


@pytest.mark.parametrize(("spec", "asks", "limits", "cure"), ESCAPES.values(), ids=list(ESCAPES))
async def test_what_no_limit_could_hold_is_refused_only_under_one(spec, asks, limits, cure):
    for limited in ("default", "other"):
        async with serving(limited) as site:
            site.offers(asks)
            told = await site.refusal(owned(pod(spec=spec, **limits)), "" if limits else "/left-out")  # fmt: skip
            assert cure in told if limited == "default" else not told


@pytest.mark.parametrize("asks", [NIC, {"exactly": ONE | {"adminAccess": True}}, None])
async def test_a_pod_that_is_not_known_to_take_a_card_is_admitted(asks):
    async with serving() as site:
        if asks:
            site.offers(asks)
            assert not await site.claim_refusal(asks, name="t")
        assert not await site.refusal(owned(pod(spec=NAMED)))


@pytest.mark.parametrize(
    "how", [{"routing": "opt-in"}, {"ignored_namespaces": ("default",)}, {"served": False}]
)
async def test_nothing_is_refused_where_gpubus_is_left_out(how):
    async with serving(**how) as site:
        site.offers(CARD)
        await site.create(owned(pod(spec=MINE)))
        assert not await site.refusal(owned(pod(spec=NAMED)))
        assert not await site.claim_refusal(CARD, name="t")
        assert not await site.claim_refusal(CARD)


async def test_a_claim_that_comes_after_its_pod_is_refused_itself():
    async with serving() as site:
        await site.create(owned(pod(spec=MINE)))
        assert "create it again" in await site.claim_refusal(CARD)
        assert "use a ResourceClaimTemplate" in await site.claim_refusal(CARD, name="t")
        await site.create(owned(pod(spec=MINE), **{ROUTING_LABEL: "ignore"}))
        assert not await site.claim_refusal(CARD)


async def test_a_queued_pod_gets_the_claim_that_it_was_queued_for_and_no_larger():
    async with serving() as site:
        site.offers(CARD)
        await site.create(owned(pod(spec=MINE)))
        assert not await site.claim_refusal(CARD)
        assert await site.claim_refusal({"exactly": {"deviceClassName": DRIVER, "count": 8}})
