"""A kubeconfig's user, logged in for as long as the process runs."""

import asyncio
import base64
import contextlib
import math
import os
import ssl
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from pipeline.errors import describe
from pipeline.kube.kubeconfig import Context
from pipeline.kube.objects import KubeStruct
from pipeline.tls import trusting

_REREAD_S = 60
_EARLY_S = 10
_PLUGIN_TIMEOUT_S = 300
"""A person may have to answer a prompt, or log in with a browser."""


class _Variable(KubeStruct):
    name: str
    value: str = ""


class _Plugin(KubeStruct):
    command: str
    api_version: str
    args: list[str] | None = None
    env: list[_Variable] | None = None
    interactive_mode: str | None = None
    provide_cluster_info: bool | None = None


class _Issued(KubeStruct):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _Reply(KubeStruct):
    status: _Issued


class Login:
    """kubernetes-asyncio would read credentials only once, and hide a plugin's prompts."""

    tls: ssl.SSLContext

    def __init__(self, context: Context) -> None:
        self._context = context
        self._secure = str(context.cluster.get("server")).startswith("https")
        self._header: str | None = None
        self._renew_at = 0.0
        self._renewing = asyncio.Lock()

    async def start(self) -> None:
        cluster = self._context.cluster
        with _file(cluster if self._secure else {}, "certificate-authority") as authority:
            self.tls = trusting(authority)
        if cluster.get("insecure-skip-tls-verify"):
            self.tls.check_hostname = False
            self.tls.verify_mode = ssl.CERT_NONE
        await self._renew()

    async def authorization(self) -> str | None:
        async with self._renewing:
            if time.time() >= self._renew_at:
                try:
                    await self._renew()
                except Exception as error:  # To the caller, a call that could not be made.
                    raise OSError(f"cannot renew the login: {describe(error)}") from error
        return self._header

    def forget(self) -> None:
        self._renew_at = 0.0

    async def _renew(self) -> None:
        user, renew_at = dict(self._context.user), time.time() + _REREAD_S
        if file := user.pop("tokenFile", None):
            user["token"] = Path(file).read_text().strip()
        if (plugin := user.pop("exec", None)) and "token" not in user:
            issued = await _run(msgspec.convert(plugin, _Plugin), self._context.cluster)
            ends = issued.expiration_timestamp
            renew_at = ends.timestamp() - _EARLY_S if ends else math.inf
            user["token"] = issued.token
            if issued.client_certificate_data:
                user["client-certificate-data"] = _base64(issued.client_certificate_data)
                user["client-key-data"] = _base64(issued.client_key_data)
        own = user if self._secure else {}
        with _file(own, "client-certificate") as certificate, _file(own, "client-key") as key:
            if certificate:
                self.tls.load_cert_chain(certificate, key)
        self._header, self._renew_at = await _header(user), renew_at


@contextlib.contextmanager
def _file(settings: dict[str, Any], key: str) -> Iterator[str | None]:
    """The file that a setting names, or for as long as it is needed one with its `-data`."""
    if data := settings.get(f"{key}-data"):
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(base64.b64decode(data))
            yield file.name
    elif key in settings and not Path(settings[key]).is_file():
        raise OSError(f"File does not exist: {settings[key]}")
    else:
        yield settings.get(key)


async def _header(user: dict[str, Any]) -> str | None:
    if "auth-provider" in user:
        return await _header_of_provider(user)
    if user.get("token"):
        return f"Bearer {user['token']}"
    if "username" in user and "password" in user:
        return "Basic " + _base64(f"{user['username']}:{user['password']}")
    return None


async def _header_of_provider(user: dict[str, Any]) -> str | None:
    """The library knows the `oidc` and `gcp` providers, and keeps what it renews in `user`.

    It takes 0.2 s and 40 MB to import, which no other user has to pay.
    """
    from kubernetes_asyncio.client import Configuration
    from kubernetes_asyncio.config.kube_config import KubeConfigLoader

    only = {
        "contexts": [{"name": "_", "context": {"cluster": "_", "user": "_"}}],
        "clusters": [{"name": "_", "cluster": {"server": ""}}],
        "users": [{"name": "_", "user": user}],
    }
    await KubeConfigLoader(only, "_").load_and_set(config := Configuration())
    return await config.get_api_key_with_prefix("BearerToken")


async def _run(plugin: _Plugin, cluster: dict[str, Any]) -> _Issued:
    interactive = plugin.interactive_mode != "Never" and bool(sys.stdin and sys.stdin.isatty())
    spec: dict[str, object] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster)
    asked = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {each.name: each.value for each in plugin.env or ()}
    variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(asked).decode()
    process = await asyncio.create_subprocess_exec(
        plugin.command,
        *plugin.args or (),
        env=os.environ | variables,
        stdin=None if interactive else asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        reply, _ = await asyncio.wait_for(process.communicate(), _PLUGIN_TIMEOUT_S)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise OSError(f"the plugin {plugin.command} ended with status {process.returncode}")
    return msgspec.json.decode(reply, type=_Reply).status


def _cluster_info(cluster: dict[str, Any]) -> dict[str, Any]:
    info = dict(cluster)
    if file := info.pop("certificate-authority", None):
        info["certificate-authority-data"] = _base64(Path(file).read_text())
    for extension in info.pop("extensions", ()):
        if extension["name"] == "client.authentication.k8s.io/exec":
            info["config"] = extension["extension"]
    return info


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
