"""Finds the cluster and its gpubus server from the command's flags."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from pathlib import Path

from msgspec import Struct

from gpubus.client.authorities import SYSTEM_TLS
from gpubus.client.server import ServerClient
from gpubus.stack_file import STACK_FILE, StackInfo, read_stack_file
from pipeline.errors import GpubusError, UsageError
from pipeline.events import decode
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.credentials import Credentials, load_credentials
from pipeline.kube.kubeconfig import current_context
from pipeline.kube.webhooks import SERVER_ANNOTATION, ServiceReference, read_registration
from pipeline.tokens import AUDIENCE, TOKEN_HEADER, VIEWER_ACCOUNT

_TOKEN_S = 600
_WRITER_ACCOUNT = "gpubus-accountant"


@dataclass
class Access:
    """What `--server`, `--kubeconfig`, `--context` and `--dir` say. A flag beats the local
    stack, and that beats kubectl's own configuration."""

    server_url: str | None
    kubeconfig: Path | None
    folder: Path
    context: str | None = None
    _found: dict[str, ServerClient] = field(default_factory=dict, init=False)
    _local: bool = field(default=False, init=False)
    """A command that began on the local stack does not turn to kubectl's cluster when that ends."""

    async def server(self, *, to_write: bool = False) -> ServerClient:
        """A client that may read, or one that may change the accounts."""
        if self.server_url is not None:
            return ServerClient(self.server_url.rstrip("/"), SYSTEM_TLS)
        if self.kubeconfig is None and (stack := self._stack()):
            return ServerClient(stack.server)
        account = _WRITER_ACCOUNT if to_write else VIEWER_ACCOUNT
        if account not in self._found:
            credentials = await load_credentials(self.config_file(), self.context)
            self._found[account] = await _discover(credentials, account)
        return self._found[account]

    @contextlib.asynccontextmanager
    async def cluster(self, *, to_write: bool = False) -> AsyncIterator[KubeClient]:
        # kubectl's present cluster need not be the one that --server belongs to.
        unsure = to_write and self.server_url and not self.context
        file = self._named_file() if unsure else self._config_file()
        if file is None and (self.context or "KUBERNETES_SERVICE_HOST" not in os.environ):
            raise self._lost("--kubeconfig FILE")
        credentials = await load_credentials(file, self.context)  # No file: the service account's.
        async with contextlib.aclosing(KubeClient(credentials)) as client:
            yield client

    def config_file(self) -> Path:
        if (file := self._config_file()) is None:
            either = "" if self.server_url else "--server URL or "
            raise self._lost(f"{either}--kubeconfig FILE")
        return file

    @cached_property
    def namespace(self) -> str:
        """The namespace of the kubeconfig's context, as it was when the command began."""
        file = self._config_file()
        return (current_context(file, self.context).namespace if file else None) or "default"

    def _named_file(self) -> Path | None:
        if self.kubeconfig is not None:
            return self.kubeconfig
        stack = self._stack()
        if stack and (self.server_url or stack.server).rstrip("/") == stack.server:
            return Path(stack.kubeconfig)
        return None

    def _config_file(self) -> Path | None:
        if named := self._named_file():
            return named
        if listed := os.environ.get("KUBECONFIG"):
            return Path(listed)
        default = Path.home() / ".kube" / "config"
        return default if default.exists() else None

    def _lost(self, flags: str) -> UsageError:
        if self.context:
            return UsageError("--context needs a kubeconfig; give --kubeconfig FILE")
        return UsageError(f"give {flags}, since no local stack is running in {self.folder}")

    def _stack(self) -> StackInfo | None:
        if self.context:
            return None
        self._local |= (self.folder / STACK_FILE).exists()
        return read_stack_file(self.folder) if self._local else None


async def _discover(credentials: Credentials, account: str) -> ServerClient:
    async with contextlib.aclosing(KubeClient(credentials)) as client:
        try:
            registration = await read_registration(client)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise GpubusError(
                    f"gpubus is not installed in the cluster at {credentials.server}; "
                    "check --kubeconfig, or give --server URL"
                ) from error
            raise _with_cure(error, VIEWER_ACCOUNT) from error
    if url := (registration.metadata.annotations or {}).get(SERVER_ANNOTATION):
        return ServerClient(url, SYSTEM_TLS)
    service = next((hook.client_config.service for hook in registration.webhooks), None)
    if service is None:
        raise GpubusError("the webhook gpubus names no Service; give --server URL")
    name = f"https:{service.name}:{service.port}"
    return ServerClient(
        f"{credentials.server}/api/v1/namespaces/{service.namespace}/services/{name}/proxy",
        credentials.tls,
        credentials.server_name,
        _Token(credentials, service, account).headers,
        cure="run `gpubus doctor`",
        proxy=credentials.proxy,
        impersonation=credentials.impersonation,
    )


class _TokenStatus(Struct):
    token: str


class _TokenReply(Struct):
    status: _TokenStatus


class _Token:
    """A short-lived token that only gpubus accepts: the user's own credentials never reach it."""

    def __init__(self, credentials: Credentials, service: ServiceReference, name: str) -> None:
        self._name = name
        self._credentials = credentials
        self._account = f"/api/v1/namespaces/{service.namespace}/serviceaccounts/{name}"
        self._token = ""
        self._renew_at = 0.0

    async def headers(self) -> Mapping[str, str]:
        if time.time() >= self._renew_at:
            request = {"spec": {"audiences": [AUDIENCE], "expirationSeconds": _TOKEN_S}}
            async with contextlib.aclosing(KubeClient(self._credentials)) as client:
                try:
                    reply = await client.call("POST", f"{self._account}/token", request)
                except ApiError as error:
                    raise _with_cure(error, self._name) from error
            self._token = decode(reply, _TokenReply).status.token
            self._renew_at = time.time() + _TOKEN_S / 2
        own = await self._credentials.authorization()
        return {TOKEN_HEADER: self._token} | ({"Authorization": own} if own else {})


def _with_cure(error: ApiError, role: str) -> GpubusError:
    """Each service account has a role of its name, for the people who may use it."""
    grant = f"ask an administrator to bind you to the role {role}"
    cure = grant if error.status == HTTPStatus.FORBIDDEN else "check --kubeconfig"
    return GpubusError(f"{error}; {cure}")
