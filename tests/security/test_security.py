"""Who may call what, over real TLS, with the real API server's reviews."""

import asyncio
import base64
import contextlib
import json
import ssl
from datetime import UTC, datetime, timedelta

import pytest

from consumers.extender.admission import webhook_configuration
from consumers.leadership.settings import ElectionSettings
from consumers.security import tls
from consumers.security.authority import client_data, server_data
from consumers.security.sources import FileSource, SecretSource
from gpubus.local.process import HOST, free_port
from gpubus.server import MAX_REVIEW_BYTES, ServerSettings, serve
from gpubus.server_settings import SecuritySettings
from gpubus.sim.fleet import run_fleet
from pipeline.bus.memory import MemoryBus
from pipeline.kube.client import ApiError
from pipeline.kube.webhooks import REGISTRATION, WEBHOOKS, read_registration
from tests.support.cluster import PODS, Cluster, args, binding
from tests.support.manifests import pod
from tests.support.servers import background, until
from tests.support.service import node

SCHEDULER = "gpubus-scheduler"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
OLD = ("/apis/metrics.nvidia.com/v1alpha1", "/apis/nvidia-gpu-scheduler/v1")
VERBS = [
    *("/filter", "/prioritize", "/preempt", "/bind"),
    *("/gpushare-scheduler/filter", "/gpushare-scheduler/bind"),
    *(
        f"{prefix}/schedule/{verb}"
        for prefix in OLD
        for verb in ("filter", "prioritize", "preempt")
    ),
]
READS = [
    "/v1/pods?watch=true",
    "/v1/status",
    "/gpushare-scheduler/inspect",
    f"{OLD[0]}/gpuinfos",
    f"{OLD[1]}/gpupods",
]


@pytest.fixture
async def start(plane, api, namespace, monkeypatch):
    monkeypatch.setattr(tls, "PERIOD_S", 0.2)
    bus = MemoryBus()
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        await enter(background(run_fleet([node("a", 16384)], plane.kubeconfig, bus, free_port())))

        async def start(source=None):
            source = source or SecretSource(namespace, "tls", [HOST], SCHEDULER)
            settings = ServerSettings(
                kubeconfig=plane.kubeconfig,
                port=free_port(),
                security=SecuritySettings(free_port(), source, SCHEDULER),
                election=ElectionSettings(namespace=namespace, advertise_host=HOST, lease_s=600),
            )
            await enter(background(serve(settings, bus)))
            server = Cluster(api, f"https://{HOST}:{settings.security.port}")
            server.plain = Cluster(api, f"http://{HOST}:{settings.port}")
            await until(lambda: server.plain.metric("nodes_alive"))
            return server

        yield start


@pytest.fixture
def context(tmp_path):
    """A client that trusts this authority, and shows this pair."""

    def make(authority, pair=None):
        made = ssl.create_default_context(cadata=authority["ca.crt"].decode())
        made.verify_flags |= ssl.VERIFY_X509_STRICT
        if pair:
            (tmp_path / "pair").write_bytes(pair["tls.crt"] + pair["tls.key"])
            made.load_cert_chain(tmp_path / "pair")
        return made

    return make


async def secret(api, namespace, name):
    found = json.loads(await api.call("GET", f"/api/v1/namespaces/{namespace}/secrets/{name}"))
    return {key: base64.b64decode(value) for key, value in found["data"].items()}


async def test_two_servers_share_one_authority_and_only_the_scheduler_binds(
    start, api, namespace, context
):
    servers = await asyncio.gather(start(), start())
    own, scheduler = [await secret(api, namespace, name) for name in ("tls", "tls-scheduler")]
    assert "ca.key" not in scheduler
    now = datetime.now(UTC)
    impostor = client_data({}, server_data({}, [HOST], now), SCHEDULER, now)
    callers = {401: None, 403: client_data({}, own, "someone", now), None: impostor}
    (refused,) = await servers[0].create(pod("refused", mem=1))
    for server in servers:
        for path in VERBS:
            assert (await server.plain.http(path, binding(refused, "a")))[0] == 404
            for status, pair in callers.items():
                assert (await server.http(path, binding(refused, "a"), ssl=context(own, pair)))[
                    0
                ] == status
    assert await servers[0].node_of("refused") is None

    for number, server in enumerate(servers):  # One of them forwards.
        (created,) = await server.create(pod(f"p{number}", mem=1))

        async def bound(server=server, created=created):
            reply = await server.http("/bind", binding(created, "a"), ssl=context(own, scheduler))
            return reply == (200, '{"Error":""}')

        await until(bound)
    assert sum([await server.plain.metric("forwarded_calls_total") for server in servers]) >= 1


async def test_readers_need_a_token_and_the_right(start, api, namespace, context):
    server = await start()
    trusting = context(await secret(api, namespace, "tls"))
    accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
    for name in ("reader", "stranger"):
        await api.call("POST", accounts, {"metadata": {"name": name}})
    named = {"metadata": {"name": namespace}}
    rules = [{"apiGroups": ["gpubus.io"], "resources": ["views"], "verbs": ["get"]}]
    subjects = [{"kind": "ServiceAccount", "name": "reader", "namespace": namespace}]
    await api.call("POST", f"{RBAC}/clusterroles", named | {"rules": rules})
    role = {"roleRef": {"kind": "ClusterRole", "name": namespace}, "subjects": subjects}
    await api.call("POST", f"{RBAC}/clusterrolebindings", named | role)

    async def token(name, *audiences):
        reply = await api.call(
            "POST", f"{accounts}/{name}/token", {"spec": {"audiences": audiences}}
        )
        return json.loads(reply)["status"]["token"]

    async def status(token, header="Authorization", path="/v1/nodes", body=None):
        value = f"Bearer {token}" if header == "Authorization" else token
        return (await server.http(path, body, ssl=trusting, headers={header: value}))[0]

    plain = await token("reader")

    async def allowed():
        return await status(plain) == 200

    await until(allowed)
    assert await status(await token("reader", "gpubus"), "X-Gpubus-Token") == 200
    assert await status(await token("reader", "another-service")) == 401
    assert await status(await token("stranger")) == 403
    assert [await status(each) for each in ("", "nonsense", "ü")] == [401] * 3
    assert {await status("", path=path) for path in READS} == {401}
    assert await status("", path="/v1/plan", body={}) == 401
    assert await status(plain, path="/filter", body=args({}, "a")) == 401
    assert [(await server.plain.http(path))[0] for path in ("/v1/nodes", "/readyz")] == [404, 200]

    reader, writer = await asyncio.open_connection(
        HOST, int(server.server.rpartition(":")[2]), ssl=trusting
    )
    writer.write(
        f"POST /admit HTTP/1.1\r\nHost: x\r\nContent-Length: {MAX_REVIEW_BYTES + 1}\r\n\r\n".encode()
    )
    assert b" 413 " in await reader.readline()
    writer.transport.abort()


async def test_an_old_pair_is_renewed_and_a_new_authority_reaches_the_webhook(
    start, api, namespace, context
):
    secrets = f"/api/v1/namespaces/{namespace}/secrets"
    old = server_data({}, [HOST], datetime.now(UTC) - timedelta(days=300))
    await api.call(
        "POST", secrets, {"metadata": {"name": "tls", "labels": {"a": "b"}}, "data": old}
    )
    server = await start()
    renewed = await secret(api, namespace, "tls")
    assert (renewed["ca.crt"], renewed["tls.crt"] == old["tls.crt"]) == (old["ca.crt"], False)
    assert json.loads(await api.call("GET", f"{secrets}/tls"))["metadata"]["labels"] == {"a": "b"}

    registration = webhook_configuration({"url": f"{server.server}/admit"})
    for hook in registration["webhooks"]:
        hook["objectSelector"] = {"matchLabels": {"only": namespace}}
    await api.call("POST", WEBHOOKS, registration)
    try:
        await api.call("PATCH", f"{secrets}/tls", {"data": None})
        manifest = pod(mem=1)
        manifest["metadata"]["labels"] = {"only": namespace}

        async def current():
            bundle = (await read_registration(api)).webhooks[0].client_config.ca_bundle
            return bundle not in (b"", old["ca.crt"])

        async def routed():
            with contextlib.suppress(ApiError):
                made = await api.call("POST", PODS, manifest, params={"dryRun": "All"})
                return json.loads(made)["spec"]["schedulerName"] == "gpubus"

        await until(current)
        await until(routed)
    finally:
        await api.call("DELETE", REGISTRATION)
    assert (await server.http("/healthz", ssl=context(old)))[0] is None
    scheduler = await secret(api, namespace, "tls-scheduler")
    assert (await server.http("/prioritize", b"", ssl=context(scheduler, scheduler)))[0] in (
        400,
        503,
    )


async def test_supplied_files_are_read_again_and_a_half_written_pair_is_passed_over(
    start, tmp_path, context, caplog
):
    first, second = (server_data({}, [HOST], datetime.now(UTC)) for _ in range(2))
    names = ("tls.crt", "tls.key", "ca.crt")

    def write(data, *names):
        for name in names:
            (tmp_path / name).write_bytes(
                "# Société\n".encode() + data[name].replace(b"\n", b"\r\n")
            )

    async def trusted_by(data):
        return (await server.http("/healthz", ssl=context(data)))[0] == 200

    write(first, *names)
    server = await start(FileSource(*(tmp_path / name for name in names)))
    write(second, "tls.crt")
    await until(lambda: "the last good ones stay in use" in caplog.text)
    assert await trusted_by(first)
    write(second, *names)
    await until(lambda: trusted_by(second))
    replaced = client_data({}, first, SCHEDULER, datetime.now(UTC))
    assert (await server.http("/bind", b"", ssl=context(second, replaced)))[0] is None
