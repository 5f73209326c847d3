"""What a server with no authority, or its webhook, gives to a caller who is not local."""

import contextlib
import json
import re
import ssl
from unittest.mock import Mock

import pytest
from aiohttp.test_utils import make_mocked_request

import gpubus.server
from consumers.leadership.settings import ElectionSettings
from consumers.security.local import is_local
from gpubus.local.process import HOST, free_port
from gpubus.server_settings import ServerSettings, WebhookSettings
from pipeline.errors import UsageError
from pipeline.http import listening
from pipeline.routing import RoutingSettings
from tests.support.cluster import Cluster, binding
from tests.support.manifests import pod
from tests.support.servers import until
from tests.support.service import node, service

PROXIED = {"X-Forwarded-For": "192.0.2.1"}
OPEN = {"/healthz", "/health", "/readyz", "/readyz/webhook", "/version"}


@pytest.mark.parametrize(
    ("peer", "own", "headers", "local"),
    [
        (HOST, HOST, {"Host": "localhost:8080"}, True),
        ("::1", "::1", {"Host": "[::1]:8080", "Origin": "http://localhost:3000"}, True),
        ("192.0.2.1", "192.0.2.2", {"Host": "localhost"}, False),
        ("192.0.2.1", HOST, {"Host": "localhost"}, False),
        pytest.param("127.0.0.6", "192.0.2.2", {"Host": "localhost"}, False, id="Istio's sidecar"),
        (HOST, HOST, PROXIED, False),
        pytest.param(HOST, HOST, {"Host": "localhost.example"}, False, id="DNS rebinding"),
        (HOST, HOST, {"Origin": "https://page.example"}, False),
        (HOST, HOST, {"Origin": "null"}, False),
        (HOST, HOST, {"Origin": "http://["}, False),
    ],
)
def test_who_is_local(peer, own, headers, local):
    transport = Mock(get_extra_info={"peername": (peer, 1), "sockname": (own, 2)}.get)
    assert is_local(make_mocked_request("GET", "/", headers, transport=transport)) is local


@contextlib.asynccontextmanager
async def with_webhook(plane, api, **settings):
    webhook = WebhookSettings(free_port(), plane.cert_file, plane.key_file)
    async with service(plane, api, [node("a", 16384)], webhook=webhook, **settings) as plain:
        secure = Cluster(api, f"https://{HOST}:{webhook.port}")
        secure.tls = ssl.create_default_context(cafile=plane.cert_file)
        yield plain, secure


async def test_every_route_but_the_probes_and_the_webhook_refuses(plane, api, monkeypatch):
    routes = {}

    def on_loopback(app, host, port, tls):
        routes[bool(tls)] = [(r.method, r.resource.canonical) for r in app.router.routes()]
        return listening(app, HOST, port, tls)

    monkeypatch.setattr(gpubus.server, "listening", on_loopback)
    async with with_webhook(plane, api, host="0.0.0.0") as (plain, secure):
        (created,) = await plain.create(pod(mem=1))
        for server, tls, refusal in ((plain, True, 403), (secure, secure.tls, 401)):
            assert len(routes[server is secure]) > 30
            for method, path in routes[server is secure]:
                body = None if method in ("GET", "HEAD") else binding(created, "a")
                status, _ = await server.http(
                    re.sub("[{}]", "", path), body, ssl=tls, headers=PROXIED
                )
                if not path.startswith("/admit"):
                    assert status == (200 if path in OPEN else refusal), path
        assert await plain.node_of("p") is None
        assert await plain.verb("bind", binding(created, "a")) == {"Error": ""}
        admin = {"Authorization": await api._credentials.authorization()}
        assert (await secure.http("/v1/nodes", ssl=secure.tls, headers=admin))[0] == 200


def test_a_standby_elsewhere_needs_an_authority():
    with pytest.raises(UsageError, match="give --tls-secret"):
        ServerSettings(host="", election=ElectionSettings(advertise_host="192.0.2.1"))


async def test_the_webhook_tells_a_stranger_nothing_of_quotas_namespaces_or_nodes(
    plane, api, namespace
):
    opted_in = {"metadata": {"labels": {"gpubus.io/webhook": "enabled"}}}
    await api.call("PATCH", f"/api/v1/namespaces/{namespace}", opted_in)
    quota = {"metadata": {"name": "cap"}, "spec": {"hard": {"limits.nvidia.com/gpumem": 2000}}}
    await api.call("POST", f"/api/v1/namespaces/{namespace}/resourcequotas", quota)
    async with with_webhook(plane, api, routing=RoutingSettings(routing="opt-in")) as (_, server):

        async def warnings(path, where, headers, **limits):
            made = pod(mem=5000, **limits)
            if path == "workloads":
                made = {"kind": "Job", "metadata": {"name": "j"}, "spec": {"template": made}}
            made["metadata"]["namespace"] = where
            body = {"request": {"uid": "u", "object": made}}
            _, text = await server.http(f"/admit/{path}", body, ssl=server.tls, headers=headers)
            return json.loads(text)["response"]["warnings"]

        assert "allows 2000" in (await until(lambda: warnings("enabled", namespace, {})))[0]
        for path in ("enabled", "workloads"):
            for headers, alike in (({}, False), (PROXIED, True)):
                theirs, other = [await warnings(path, n, headers) for n in (namespace, "default")]
                assert (theirs == other) is alike
        assert other[0].startswith("unless its namespace has opted in: ")
        card = {"nvidia.com/hostdev": 1}
        assert "no node offers" in (await warnings("enabled", "default", {}, **card))[0]
        assert await warnings("enabled", "default", PROXIED, **card) == []
