"""A kubeconfig means to gpubus what it means to kubectl."""

import asyncio
import contextlib
import json
import os
import ssl
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import pytest
import yaml
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from gpubus.local import install
from gpubus.local.process import HOST, free_port
from pipeline.errors import UsageError
from pipeline.http import listening
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.credentials import load_credentials
from pipeline.kube.kubeconfig import current_context
from tests.support.cluster import PODS


def config(name, current=None, cluster=None, user=None):
    return {
        "current-context": name if current is None else current,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": name}}],
        "clusters": [{"name": name, "cluster": {"server": f"https://{name}.invalid"} | (cluster or {})}],
        "users": [{"name": name, "user": {"token": name} if user is None else user}],
    }  # fmt: skip


def written(folder, *configs):
    paths = [folder / f"config-{n}" for n in range(len(configs))]
    for path, content in zip(paths, configs, strict=True):
        if content is not None:
            path.write_text(yaml.safe_dump(content) if content else "")
    return Path(os.pathsep.join(map(str, paths)))


LISTS = {
    "the first current context wins": ([config("staging"), config("prod")], "staging"),
    "an empty one is passed over": ([config("staging", ""), config("prod")], "prod"),
    "a later empty one changes nothing": ([config("staging"), config("prod", "")], "staging"),
    "it may be in a later file": ([config("staging", "prod"), config("prod", "staging")], "prod"),
    "files may be empty or missing": ([{}, None, config("staging"), {}], "staging"),
    "the first of a name wins": ([config("prod"), config("prod", cluster={"server": "https://x.invalid"})], "prod"),
}  # fmt: skip


@pytest.mark.parametrize(("configs", "want"), LISTS.values(), ids=list(LISTS))
async def test_a_list_of_files_names_the_cluster_that_kubectl_would(tmp_path, configs, want):
    files = written(tmp_path, *configs)
    credentials = await load_credentials(files)
    ours = (
        credentials.server,
        await credentials.authorization(),
        current_context(files, None).namespace,
    )
    assert ours == (f"https://{want}.invalid", f"Bearer {want}", want)
    kubectl = [await install.kubernetes_bin() / "kubectl", "config", "view", "--minify", "-ojson"]
    theirs = subprocess.check_output(kubectl, env={"KUBECONFIG": str(files)}, timeout=60)
    assert json.loads(theirs)["clusters"][0]["cluster"]["server"] == credentials.server


@pytest.fixture
def login(plane, tmp_path):
    """Writes a kubeconfig for the real API server, with these settings of the user."""
    real = yaml.safe_load(plane.kubeconfig.read_text())

    def write(user, **cluster):
        return written(tmp_path, config("a", None, real["clusters"][0]["cluster"] | cluster, user))

    write.token = real["users"][0]["user"]["token"]
    return write


async def test_a_token_file_is_read_again_once_it_is_refused(login, tmp_path):
    (tmp_path / "token").write_text("stale\n")
    async with KubeClient.connect(login({"tokenFile": "token"})) as client:
        (tmp_path / "token").write_text(login.token + "\n")
        with pytest.raises(ApiError, match="401"):
            await client.call("GET", PODS)
        assert b"PodList" in await client.call("GET", PODS)


async def test_a_plugin_may_prompt_and_is_asked_again_when_its_token_ends(login, tmp_path, capfd):
    script = tmp_path / "plugin"
    script.write_text('#!/bin/sh\necho "$PROMPT $KUBERNETES_EXEC_INFO" >&2\ncat "$1"\n')
    script.chmod(0o755)

    def issue(token, ends):
        status = {"token": token, "expirationTimestamp": f"{ends}-01-01T00:00:00Z"}
        (tmp_path / "reply").write_text(json.dumps({"status": status}))

    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "./plugin",
        "args": [str(tmp_path / "reply")],
        "env": [{"name": "PROMPT", "value": "Touch your key"}],
        "provideClusterInfo": True,
    }
    issue("ended", 2001)
    async with KubeClient.connect(login({"exec": plugin})) as client:
        (tmp_path / "reply").unlink()
        with pytest.raises(ApiError, match=r"cannot renew the login: .* ended with status 1"):
            await client.call("GET", PODS)
        issue(login.token, 2999)
        replies = await asyncio.gather(*(client.call("GET", PODS) for _ in range(3)))
    assert all(b"PodList" in reply for reply in replies)
    prompts = capfd.readouterr().err
    assert prompts.count("Touch your key") == prompts.count(f'"server":"https://{HOST}') == 3


async def test_as_is_who_the_api_server_sees(login):
    user = {"token": login.token, "as": "ada", "as-groups": ["ml", "ops"], "as-user-extra": {"a/b": ["c"]}}  # fmt: skip
    async with KubeClient.connect(login(user)) as client:
        reply = await client.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    assert json.loads(reply)["status"]["userInfo"] == {
        "username": "ada",
        "groups": ["ml", "ops", "system:authenticated"],
        "extra": {"a/b": ["c"]},
    }


async def test_calls_go_through_the_proxy_url(login, plane):
    asked = []

    async def pump(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def tunnel(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        far_reader, far_writer = await asyncio.open_connection(HOST, plane.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    port = free_port()
    file = login({"token": login.token}, **{"proxy-url": f"http://{HOST}:{port}"})
    async with await asyncio.start_server(tunnel, HOST, port), KubeClient.connect(file) as client:
        assert b"PodList" in await client.call("GET", PODS)
    assert asked == [[b"CONNECT", f"{HOST}:{plane.port}".encode()]]


PROXIED = {
    ("api.invalid", ""): True,
    ("api.invalid:6443", "other, .invalid"): False,
    ("192.0.2.7:6443", "198.51.100.0/24"): True,
    ("192.0.2.7:6443", "other, 192.0.2.0/24"): False,
    ("127.0.0.1:6443", ""): False,
    ("localhost:6443", ""): False,
}


async def test_the_proxy_of_the_environment(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTPS_PROXY", "proxy.invalid:3128")
    for (host, no_proxy), proxied in PROXIED.items():
        monkeypatch.setenv("NO_PROXY", no_proxy)
        file = written(tmp_path, config("a", cluster={"server": f"https://{host}"}))
        want = "http://proxy.invalid:3128" if proxied else None
        assert (await load_credentials(file)).proxy == want, host


ID_TOKEN = "e30.e30.signed"
HEADERS = {
    "Bearer secret": {"token": "secret"},
    "Basic YTpi": {"username": "a", "password": "b"},
    f"Bearer {ID_TOKEN}": {"auth-provider": {"name": "oidc", "config": {"id-token": ID_TOKEN}}},
    None: {},
}


@pytest.mark.parametrize(("header", "user"), HEADERS.items(), ids=list(map(str, HEADERS)))
async def test_each_kind_of_user_gives_its_header(tmp_path, header, user):
    credentials = await load_credentials(written(tmp_path, config("a", user=user)))
    assert await credentials.authorization() == header


REFUSED = {
    "does not exist: .*gone.crt": config("a", cluster={"certificate-authority": "gone.crt"}),
    "no current context": config("a", ""),
    "not an HTTP proxy": config("a", cluster={"proxy-url": "socks5://localhost:1080"}),
    "ended with status 3": config("a", user={"exec": {"apiVersion": "v1", "command": sys.executable, "args": ["-c", "exit(3)"]}}),
}  # fmt: skip


@pytest.mark.parametrize(("words", "content"), REFUSED.items(), ids=list(REFUSED))
async def test_what_cannot_be_used_is_refused(tmp_path, words, content):
    with pytest.raises(UsageError, match=words):
        await load_credentials(written(tmp_path, content))


def issued(name, issuer=None, *, authority):
    """With none of the extensions that the strict checks want."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    by, signing = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    day, address = timedelta(days=1), x509.IPAddress(ip_address(HOST))
    builder = x509.CertificateBuilder(by, subject, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.BasicConstraints(authority, None), False)
    builder = builder.add_extension(x509.SubjectAlternativeName([address]), False)
    return builder.sign(signing, hashes.SHA256()), key


async def test_an_intermediate_authority_without_key_ids_is_an_anchor(tmp_path, monkeypatch):
    root = issued("root", authority=True)
    middle = issued("middle", root, authority=True)
    leaf, key = issued("leaf", middle, authority=False)
    secret = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    (tmp_path / "pair").write_bytes(leaf.public_bytes(pem.Encoding.PEM) + secret)
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(tmp_path / "pair")
    default = ssl.create_default_context

    def as_in_python_3_13(**settings):
        context = default(**settings)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    port = free_port()
    cluster = {"server": f"https://{HOST}:{port}", "certificate-authority": "ca.crt"}
    async with listening(web.Application(), HOST, port, serving):
        for anchor, words in ((middle, "404"), (issued("other", authority=True), "VERIFY_FAILED")):
            (tmp_path / "ca.crt").write_bytes(anchor[0].public_bytes(pem.Encoding.PEM))
            async with KubeClient.connect(written(tmp_path, config("a", None, cluster))) as client:
                with pytest.raises(ApiError, match=words):
                    await client.call("GET", "/")
