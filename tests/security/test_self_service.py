"""Two tenants, with the real API server, the chart's roles and policy, and the real command."""

import asyncio
import contextlib
import json
import re
import ssl
import uuid
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import aiohttp
import pytest
import yaml
from aiohttp import web

import gpubus.server
from consumers.leadership.settings import ElectionSettings
from consumers.security import logins, readers, rights
from consumers.security.authority import client_data, server_data
from consumers.security.callers import NARROWED
from consumers.security.login_objects import NOT_YOURS, POLICY
from consumers.security.sources import FileSource
from gpubus.local.custom_resources import install_custom_resources
from gpubus.local.process import HOST, free_port
from gpubus.server import ServerSettings, serve
from gpubus.server_settings import SecuritySettings
from gpubus.sim.fleet import run_fleet
from pipeline.bus.memory import MemoryBus
from pipeline.http import listening
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.failures import ignoring
from pipeline.logins import LOGINS, PROOF, ROUTE, SLOTS, User, login_manifest, login_name
from pipeline.teams import USER_ANNOTATION
from pipeline.tokens import TOKEN_HEADER
from tests.chart.helm import render
from tests.support.cluster import Cluster, args, binding
from tests.support.manifests import pod
from tests.support.proxy import proxied_api
from tests.support.quotas import team
from tests.support.servers import background, until
from tests.support.service import node

TENANTS = ("zebra", "quokka")
"""Every name of a tenant's has its word in it: namespace, pods, team, person and labels."""
OPEN = {"/healthz", "/health", "/readyz", "/readyz/webhook", "/version"}
QUESTIONS = {
    "/v1/nodes": [""],
    "/v1/pods": [""],
    "/v1/why": ["pod={home}/{own}-waits"],
    "/v1/queue": [""],
    "/v1/quotas": [""],
    "/v1/history": ["", "node=a", "node=a&gpu={card}"],
    "/v1/timeline": ["namespace={home}&job={own}-runs"],
    "/v1/holders": ["node=a"],
    "/v1/report": [f"by={key}" for key in ("namespace", "team", "user", "job", "pod")],
    "/v1/idle": ["by=pod", "by=namespace"],
    "/v1/rights": [""],
    "/v1/free": [""],
}
"""A route that is opened to tenants has to be added here. Each answer names the asker's work."""
NAMELESS = {"/v1/free"}
COMMANDS = [
    "why {own}-waits -n {home}",
    "why {own}-waits -A",
    "queue",
    "quota",
    "top node -d",
    "top pod -A",
    "idle",
    "history",
    "history --node a --at now",
    "report --by user",
    "jobs -A",
    "why job/{own}-job -A",
]
_PLURALS = {"ValidatingAdmissionPolicy": "validatingadmissionpolicies"}
_OF_THE_CHART = ("gpubus-server", "gpubus-self-service", "gpubus-discovery", POLICY)
_OF_VIEWERS = ("gpubus-viewer", "gpubus-viewers", "gpubus-reader", "gpubus-workloads")


def path_of(manifest):
    api, kind, own = manifest["apiVersion"], manifest["kind"], manifest["metadata"]
    within = f"/namespaces/{own['namespace']}" if "namespace" in own else ""
    return (
        f"/{'apis' if '/' in api else 'api'}/{api}{within}/{_PLURALS.get(kind, kind.lower() + 's')}"
    )


def named(api_version, kind, name, namespace=None, **rest):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata} | rest


def grant(home, *subjects):
    role = {"kind": "ClusterRole", "name": "gpubus-workloads"}
    rbac = "rbac.authorization.k8s.io/v1"
    return named(rbac, "RoleBinding", subjects[0]["name"], home, roleRef=role, subjects=subjects)


class Installed:
    """A leader and a standby under the chart's account. Only the Service's proxy is played."""

    def __init__(self, plane, api, namespace, stack, folder):
        self.plane, self.api, self.namespace = plane, api, namespace
        self.stack, self.folder, self.servers, self.shown = stack, folder, [], []

    async def add(self, manifest):
        path = path_of(manifest)
        made = json.loads(await self.api.call("POST", path, manifest))
        self.stack.push_async_callback(self.remove, manifest)
        return made

    async def remove(self, manifest):
        with ignoring(404):
            path = f"{path_of(manifest)}/{manifest['metadata']['name']}"
            await self.api.call("DELETE", path, {"gracePeriodSeconds": 0})

    async def token(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return json.loads(await self.api.call("POST", path, {"spec": {}}))["status"]["token"]

    def kubeconfig(self, name, base=None, **user):
        config = yaml.safe_load((base or self.proxy.kubeconfig).read_text())
        config["users"][0]["user"] |= user
        (path := self.folder / name).write_text(yaml.safe_dump(config))
        return path

    async def install(self):
        await install_custom_resources(self.plane.kubeconfig)
        values = {"rbac": {"viewers": [{"kind": "User", "name": "operator"}]}}
        self.chart = await render(values, self.namespace)
        for (kind, name), manifest in self.chart.items():
            if name in _OF_THE_CHART + _OF_VIEWERS and re.search("Role|Account|Admission", kind):
                await self.remove(manifest)  # An earlier test may have left the local stack's.
                await self.add(manifest)
        registration = self.chart["MutatingWebhookConfiguration", "gpubus"]
        for hook in registration["webhooks"]:  # It is only to be read.
            hook["objectSelector"] = {"matchLabels": {"no": "pod"}}
        await self.add(registration)
        self.proxy = await self.stack.enter_async_context(proxied_api(self.plane, self.folder))
        self.proxy.intercept = self._service_proxy

    async def refuses_a_lie(self):
        with ignoring(403):
            false = login_manifest(User("operator"), "f", "")
            return not await self.api.call("POST", LOGINS, false, params={"dryRun": "All"})
        return True

    async def start(self):
        now, bus, enter = datetime.now(UTC), MemoryBus(), self.stack.enter_async_context
        own = server_data({}, [HOST], now)
        pair, names = client_data({}, own, "scheduler", now), ("tls.crt", "tls.key", "ca.crt")
        for name, data in (own | {"pair": pair["tls.crt"] + pair["tls.key"]}).items():
            (self.folder / name).write_bytes(data)
        self.tls, self.scheduler = (
            ssl.create_default_context(cafile=self.folder / "ca.crt") for _ in range(2)
        )
        self.scheduler.load_cert_chain(self.folder / "pair")
        token = await self.token(self.namespace, "gpubus-server")
        fleet = run_fleet([node("a", 16384, 16384)], self.plane.kubeconfig, bus, free_port())
        await enter(background(fleet))
        for leads in (1, 0):
            source = FileSource(*(self.folder / name for name in names))
            settings = ServerSettings(
                kubeconfig=self.kubeconfig("server", self.plane.kubeconfig, token=token),
                port=free_port(),
                security=SecuritySettings(free_port(), source, "scheduler"),
                election=ElectionSettings(
                    namespace=self.namespace, advertise_host=HOST, lease_s=600
                ),
            )
            await enter(background(serve(settings, bus)))
            self.servers.append(Cluster(self.api, f"https://{HOST}:{settings.security.port}"))
            plain = Cluster(self.api, f"http://{HOST}:{settings.port}")
            await until(lambda plain=plain: plain.metric("nodes_alive"))
            await until(lambda plain=plain, leads=leads: not leads or plain.metric("leader"))

    async def ask(self, token, path, body=None, server=1):
        return await self.servers[server].http(
            path, body, ssl=self.tls, headers={TOKEN_HEADER: token}
        )

    async def _service_proxy(self, request, forward):
        """The API server authorizes the call, and then finds that no pod is behind the Service."""
        reply = await forward()
        path = request.raw_path.partition("/services/https:gpubus:443/proxy")[2]
        if not path or reply.status in (401, 403):
            return reply
        self.shown.append(request.headers[TOKEN_HEADER])
        status, text = await self.ask(self.shown[-1], path, await request.read() or None)
        return web.Response(status=status, text=text)

    async def settle_in(self, own, card):
        """One pod runs, and one waits for both cards."""
        home = f"{own}-{uuid.uuid4().hex[:6]}"
        await self.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": home}})
        await self.add(team(f"{own}-team", home, parent="research", guarantee={"*": 1}))
        await self.add(named("v1", "ServiceAccount", "program", home))
        program = {"kind": "ServiceAccount", "name": "program", "namespace": home}
        await self.add(grant(home, {"kind": "User", "name": f"{own}@example.com"}, program))
        template = {"spec": pod(gpu=1, spec={"restartPolicy": "Never"})["spec"]}
        await self.add(named("batch/v1", "Job", f"{own}-job", home, spec={"template": template}))
        made = {}
        for what, count in (("runs", 1), ("waits", 2)):
            notes = {USER_ANNOTATION: f"{own}@example.com"}
            made[what] = pod(
                f"{own}-{what}", gpu=count, annotations=notes, spec={"schedulerName": "gpubus"}
            )
            made[what]["metadata"] |= {"namespace": home, "labels": {"project": own}}
        runs = await self.add(made["runs"])

        async def bound():
            call = binding(runs, "a") | {"PodNamespace": home}
            return await self.servers[0].http("/bind", call, ssl=self.scheduler) == (
                200,
                '{"Error":""}',
            )

        await until(bound)
        token = await self.token(home, "program")
        return SimpleNamespace(own=own, home=home, card=card, token=token, waits=made["waits"])


@pytest.fixture
async def site(plane, api, namespace, tmp_path, monkeypatch):
    routes = []

    def noting(app, host, port, tls):
        if tls:
            routes[:] = [(r.method, r.resource.canonical) for r in app.router.routes()]
        return listening(app, host, port, tls)

    monkeypatch.setattr(gpubus.server, "listening", noting)
    monkeypatch.setattr(logins, "_IN_FORCE_AFTER", timedelta(0))
    async with contextlib.AsyncExitStack() as stack:
        site = Installed(plane, api, namespace, stack, tmp_path)
        await site.install()
        await site.add(team("research") | {"spec": {"limit": {"*": 8}}})
        await site.start()
        await until(site.refuses_a_lie)
        site.routes = routes
        site.tenants = [await site.settle_in(own, card) for card, own in enumerate(TENANTS)]
        for tenant in site.tenants:
            waits = await site.add(tenant.waits)
            await site.servers[0].http("/filter", args(waits, "a"), ssl=site.scheduler)
        yield site


async def test_each_tenant_sees_their_own_and_no_more(site, command, monkeypatch):
    """One test, as the site takes seconds to set up."""
    await every_route_is_narrowed_or_closed(site)
    await another_namespace_is_refused_whether_or_not_it_exists(site)
    await the_commands_need_nothing_but_a_kubeconfig(site, command)
    await a_login_cannot_lie_or_pile_up(site)
    await rights_count_as_they_come_and_go(site, command, monkeypatch)
    await no_login_is_believed_without_the_policy(site, command)


async def every_route_is_narrowed_or_closed(site):
    assert len(site.routes) > 40
    assert NARROWED == QUESTIONS.keys() <= {path for _, path in site.routes}
    for tenant, other in (site.tenants, site.tenants[::-1]):
        for method, path in site.routes:
            if method == "HEAD" or path in OPEN or path.startswith("/admit"):
                continue
            if path not in QUESTIONS:
                body = None if method == "GET" else {}
                status, text = await site.ask(tenant.token, re.sub("[{}]", "", path), body)
                assert (status in (401, 403), other.own in text) == (True, False), path
            for query in QUESTIONS.get(path, ()):
                url = f"{path}?{query.format_map(vars(tenant))}"
                for server in (0, 1):

                    async def answered(
                        url=url, server=server, tenant=tenant, other=other, path=path
                    ):
                        status, text = await site.ask(tenant.token, url, server=server)
                        assert other.own not in text, url
                        return status == 200 and (tenant.own in text or path in NAMELESS)

                    await until(answered)
    zebra = site.tenants[0]
    why = json.loads((await site.ask(zebra.token, f"/v1/why?pod={zebra.home}/zebra-waits"))[1])
    assert "another team" in json.dumps(why["remedies"])
    teams = json.loads((await site.ask(zebra.token, "/v1/quotas"))[1])["items"]
    assert {each["name"]: each["cards"]["used"] for each in teams} == {
        "research": None,
        "zebra-team": 1,
    }


async def another_namespace_is_refused_whether_or_not_it_exists(site):
    zebra, quokka = site.tenants
    for path in (*(f"{path}?namespace=%s" for path in QUESTIONS), "/v1/why?pod=%s/quokka-runs"):
        real, unreal = [await site.ask(zebra.token, path % name) for name in (quokka.home, "none")]
        assert (real[0], real[1].replace(quokka.home, "none")) == unreal
        assert real[0] == 403
    status, text = await site.ask(zebra.token, f"/v1/why?pod={zebra.home}/quokka-runs")
    assert (status, quokka.home in text) == (404, False)


async def the_commands_need_nothing_but_a_kubeconfig(site, command):
    zebra, quokka = site.tenants
    command.setenv("KUBECONFIG", str(site.proxy.kubeconfig))
    for line in COMMANDS:
        text = await command(f"{line.format_map(vars(zebra))} --as zebra@example.com")
        assert ("zebra" in text, "quokka" in text) == (True, False), line
    assert "Test GPU" in await command("free --as zebra@example.com")
    assert "may not list pods" in await command(
        f"top pod -n {quokka.home} --as zebra@example.com", 1
    )
    assert "gpubus-viewer" in await command("defrag --as zebra@example.com", 1)
    assert "in no namespace" in await command("free --as stranger", 1)
    own = site.kubeconfig("own", token=quokka.token)
    assert "quokka-waits" in await command(f"queue --kubeconfig {own}")
    assert all(each.startswith((PROOF, logins.SESSION)) for each in site.shown)
    assert await Cluster(site.api, "").items(LOGINS) == []
    assert (await site.ask(site.shown[-1], ROUTE))[0] == 401  # No token gives another.
    assert (await site.ask(site.shown[-2], ROUTE))[0] == 401  # No Login counts twice.

    both = await command.json(f"report -n {zebra.home} -n {quokka.home} --as operator")
    assert [each["namespace"] for each in both["items"]] == [quokka.home, zebra.home]
    one = await command.json(f"report -n {zebra.home} --as operator")
    assert [each["namespace"] for each in one["items"]] == [zebra.home]
    assert "quokka-runs" in await command.words(f"why {zebra.home}/zebra-waits --as operator")


async def a_login_cannot_lie_or_pile_up(site):
    name = "Zoë.Zebra@example.com" * 12
    user = User(name, groups=["system:authenticated"])
    true = login_manifest(user, "0", "secret")

    def with_metadata(**more):
        return true | {"metadata": true["metadata"] | more}

    fields = {"manager": "m", "operation": "Update", "apiVersion": true["apiVersion"]}
    fields |= {"fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:" + "x" * 9999: {}}}}
    lies = [
        User("operator", groups=user.groups),
        User(name, groups=[*user.groups, "system:masters"]),
        User(name, groups=user.groups, uid="1"),
        User(name, groups=user.groups, extra={"scopes": ["all"]}),
    ]
    refused = [
        *((NOT_YOURS, true | {"spec": login_manifest(lie, "0", "")["spec"]}) for lie in lies),
        ("own names", with_metadata(name=login_name(user, "10"))),
        ("own names", with_metadata(name=login_name(User("operator"), "0"))),
        ("small", with_metadata(finalizers=["example.com/stay"])),
        ("small", with_metadata(annotations={"a": "x" * 2000})),
        ("small", with_metadata(managedFields=[fields])),
    ]
    async with KubeClient.connect(
        site.kubeconfig("zoe", site.plane.kubeconfig, **{"as": name})
    ) as api:
        for words, manifest in refused:
            with pytest.raises(ApiError, match=words):
                await api.call("POST", LOGINS, manifest)
        await api.call("POST", LOGINS, true)
        for method, path in (
            ("GET", LOGINS),
            ("POST", f"/api/v1/namespaces/{site.namespace}/services/https:gpubus:443/proxy/admit"),
        ):
            with pytest.raises(ApiError, match="403"):
                await api.call(method, path)
    proof = f"{PROOF}{login_name(user, '0')}"
    assert [(await site.ask(f"{proof}:{each}", ROUTE))[0] for each in ("guess", "secret")] == [
        401,
        200,
    ]


async def rights_count_as_they_come_and_go(site, command, monkeypatch):
    zebra, quokka = site.tenants
    for module, name in ((rights, "ALLOWED_S"), (rights, "DENIED_S"), (readers, "_RECHECK_S")):
        monkeypatch.setattr(module, name, 0.05)
    await site.add(
        wider := grant(
            quokka.home, {"kind": "ServiceAccount", "name": "program", "namespace": zebra.home}
        )
    )

    async def sees_both():
        await site.ask(zebra.token, f"/v1/rights?namespace={quokka.home}")
        return quokka.home in (await site.ask(zebra.token, "/v1/rights"))[1]

    await until(sees_both)
    url, headers = (
        f"{site.servers[1].server}/v1/pods?watch=true",
        {"Authorization": f"Bearer {zebra.token}"},
    )
    async with aiohttp.request("GET", url, headers=headers, ssl=site.tls) as watch:
        assert b"quokka-runs" in await watch.content.readuntil(b"BOOKMARK")
        await site.remove(wider)
        last = json.loads((await asyncio.wait_for(watch.read(), 60)).splitlines()[-1])
    assert (last["type"], last["object"]["reason"]) == ("ERROR", "Forbidden")
    async with aiohttp.request("GET", url, headers=headers, ssl=site.tls) as watch:
        present = await watch.content.readuntil(b"BOOKMARK")
    assert (b"zebra-runs" in present, b"quokka" in present) == (True, False)

    await site.remove(zebra.waits)

    async def none_left():
        return "Nothing of yours waits" in await command("queue --as zebra@example.com")

    await until(none_left)
    everywhere = grant(None, {"kind": "User", "name": "auditor"}) | {"kind": "ClusterRoleBinding"}
    await site.add(everywhere)
    await until(lambda: may_list_all(site, "auditor"))
    assert {"zebra", "quokka"} <= set(re.findall(r"\w+", await command("top pod -A --as auditor")))
    assert "gpubus-viewer" in await command("defrag --as auditor", 1)


async def may_list_all(site, user):
    spec = {"user": user, "resourceAttributes": {"verb": "list", "resource": "pods"}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return json.loads(await site.api.call("POST", path, {"spec": spec}))["status"]["allowed"]


async def no_login_is_believed_without_the_policy(site, command):
    enforcing = site.chart["ValidatingAdmissionPolicyBinding", POLICY]
    path, operator = f"{path_of(enforcing)}/{POLICY}", User("operator")

    async def stored(slot):
        with ignoring(403):
            return await site.api.call("POST", LOGINS, login_manifest(operator, slot, "secret"))
        return None

    async def redeemed(slot):
        status, text = await site.ask(f"{PROOF}{login_name(operator, slot)}:secret", ROUTE)
        return status, POLICY in text

    await site.api.call("PATCH", path, {"spec": {"validationActions": ["Warn"]}})
    for slot in SLOTS[:3]:
        made = json.loads(await until(lambda slot=slot: stored(slot)))
    assert await redeemed("0") == (503, True)
    await site.remove(enforcing)
    assert await redeemed("1") == (503, True)
    assert POLICY in await command("queue --as zebra@example.com", 1)

    async def enforced_anew():
        await site.remove(enforcing)
        new = (await site.add(enforcing))["metadata"]["creationTimestamp"]
        return new > made["metadata"]["creationTimestamp"]

    await until(enforced_anew)
    await until(site.refuses_a_lie)
    assert await redeemed("2") == (503, True)  # It is older than the policy.
