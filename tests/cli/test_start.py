"""A command loads only what it needs."""

import asyncio
import os
import re
import ssl
import subprocess
import sys

import pytest
from aiohttp import web

from consumers.explain.answers import Answer
from gpubus.local.certificate import write_certificate
from gpubus.local.process import HOST, free_port
from pipeline.http import json_reply, listening

HEAVY = (
    *("numpy", "aiokafka", "grpc", "kubernetes_asyncio", "cryptography", "prometheus_client"),
    *("pynvml", "uvloop", "aiohttp.web", "agents", "gpubus.server", "gpubus.replay"),
    *("consumers.state", "consumers.placement", "consumers.scheduler"),
)
REPLIES = {
    "/v1/why": Answer(pod="default/a", state="bound", summary="It runs."),
    **{f"/v1/{name}": {"items": []} for name in ("nodes", "pods", "queue", "quotas", "free")},
}


def server():
    async def reply(request):
        return json_reply(REPLIES[request.path])

    app = web.Application()
    app.add_routes(web.get(path, reply) for path in REPLIES)
    return app


async def gpubus(folder, line, **variables):
    """What it printed, and on stderr each module that it imported."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("GPUBUS_", "KUBE", "SSL_"))}
    env |= {"HOME": str(folder)} | variables
    command = [sys.executable, "-v", "-m", "gpubus", *line.split()]
    options = {"cwd": folder, "env": env, "capture_output": True, "text": True, "timeout": 60}
    return await asyncio.to_thread(subprocess.run, command, **options)


LIGHT = {
    "--version": "gpubus 0.",
    "--help": "Show each GPU quota",
    "top node": "No GPU agent has reported yet.",
    "-d top node": "No GPU agent has reported yet.",
    "top pod -A": "There is no GPU pod",
    "free": "No GPU agent has reported yet.",
    "why a": "It runs.",
    "queue": "Nothing waits",
    "quota": "No quota limits",
}


@pytest.mark.parametrize(("line", "words"), LIGHT.items(), ids=list(LIGHT))
async def test_it_imports_nothing_of_the_server(tmp_path, line, words):
    async with listening(server(), HOST, port := free_port()):
        done = await gpubus(tmp_path, line, GPUBUS_SERVER=f"http://{HOST}:{port}")
    imported = set(re.findall(r"(?m)^import '([\w.]+)'", done.stderr))
    assert words in done.stdout
    assert "gpubus.cli.main" in imported
    assert imported.intersection(HEAVY) == set()


async def test_a_name_that_the_locale_lacks_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setitem(REPLIES, "/v1/why", Answer(pod="default/a", state="bound", summary="Zoë"))
    async with listening(server(), HOST, port := free_port()):
        url = f"http://{HOST}:{port}"
        done = await gpubus(tmp_path, "why a", GPUBUS_SERVER=url, PYTHONIOENCODING="ascii")
    assert done.stdout == "Zo\\xeb\n"


@pytest.mark.parametrize("redirected", [False, True])
async def test_a_certificate_is_checked_against_the_systems_authorities(tmp_path, redirected):
    async def redirect(request):
        raise web.HTTPFound(f"https://{HOST}:{port}{request.path}")

    (front := web.Application()).add_routes(web.get(path, redirect) for path in REPLIES)
    write_certificate(certificate := tmp_path / "tls.crt", key := tmp_path / "tls.key")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    async with (
        listening(server(), HOST, port := free_port(), tls),
        listening(front, HOST, plain := free_port()),
    ):
        url = f"http://{HOST}:{plain}" if redirected else f"https://{HOST}:{port}"
        line = f"top node --server {url}"
        trusted = await gpubus(tmp_path, line, SSL_CERT_FILE=str(certificate))
        unknown = await gpubus(tmp_path, line)
    assert "No GPU agent" in trusted.stdout
    assert (unknown.returncode, "CERTIFICATE_VERIFY_FAILED" in unknown.stderr) == (1, True)
