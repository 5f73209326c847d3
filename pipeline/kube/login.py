"""A kubeconfig's user, logged in for as long as the process runs."""

import asyncio
import base64
import math
import os
import ssl
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config.kube_config import KubeConfigLoader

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
    """The library reads credentials once, and hides a plugin's prompts. So it gets a user
    whose token file has been read, and whose plugin has been run."""

    tls: ssl.SSLContext

    def __init__(self, context: Context) -> None:
        self._context = context
        self._header: str | None = None
        self._renew_at = 0.0
        self._renewing = asyncio.Lock()

    async def start(self) -> None:
        config = await self._load({})
        self.tls = trusting(config.ssl_ca_cert)
        if not config.verify_ssl:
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
        config = await self._load(user)
        if config.cert_file:
            self.tls.load_cert_chain(config.cert_file, config.key_file)
        self._header = await config.get_api_key_with_prefix("BearerToken")
        self._renew_at = renew_at

    async def _load(self, user: dict[str, Any]) -> Configuration:
        only = {
            "contexts": [{"name": "_", "context": {"cluster": "_", "user": "_"}}],
            "clusters": [{"name": "_", "cluster": self._context.cluster}],
            "users": [{"name": "_", "user": user}],
        }
        config = Configuration()
        await KubeConfigLoader(only, "_").load_and_set(config)
        return config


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
