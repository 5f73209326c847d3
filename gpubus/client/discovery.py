"""Finds the cluster and its gpubus server from the command's flags."""

import contextlib
import os
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

from gpubus.client.authorities import SYSTEM_TLS
from gpubus.client.scope import Scope
from gpubus.client.server import ServerClient
from gpubus.client.tokens import Tokens, with_cure
from gpubus.stack_file import STACK_FILE, StackInfo, read_stack_file
from pipeline.errors import GpubusError, UsageError
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.credentials import Credentials, load_credentials
from pipeline.kube.failures import ignoring
from pipeline.kube.kubeconfig import current_context
from pipeline.kube.webhooks import SERVER_ANNOTATION, ClientConfig, read_registration
from pipeline.tokens import VIEWER_ACCOUNT

_WRITER_ACCOUNT = "gpubus-accountant"


@dataclass
class Access:
    """What `--server`, `--kubeconfig`, `--context`, `--as` and `--dir` say. A flag beats the
    local stack, and that beats kubectl's own configuration."""

    server_url: str | None
    kubeconfig: Path | None
    folder: Path
    context: str | None = None
    as_user: str | None = None
    _found: dict[str, ServerClient] = field(default_factory=dict, init=False)
    _local: bool = field(default=False, init=False)
    """A command that began on the local stack does not turn to kubectl's cluster when that ends."""

    async def server(self, *, to_write: bool = False) -> ServerClient:
        """A client that may read, or one that may change the accounts."""
        if self.server_url is not None and self.as_user:
            raise UsageError("--as asks the cluster for a user's rights; drop --server")
        if self.server_url is not None:
            return ServerClient(self.server_url.rstrip("/"), SYSTEM_TLS)
        if self.kubeconfig is None and not self.as_user and (stack := self._stack()):
            return ServerClient(stack.server)
        account = _WRITER_ACCOUNT if to_write else VIEWER_ACCOUNT
        if account not in self._found:
            credentials = await self._credentials(self.config_file())
            self._found[account] = await _discover(credentials, account)
        return self._found[account]

    @contextlib.asynccontextmanager
    async def cluster(self, *, to_write: bool = False) -> AsyncIterator[KubeClient]:
        # kubectl's present cluster need not be the one that --server belongs to.
        unsure = to_write and self.server_url and not self.context
        file = self._named_file() if unsure else self._config_file()
        if file is None and (self.context or "KUBERNETES_SERVICE_HOST" not in os.environ):
            raise self._lost("--kubeconfig FILE")
        credentials = await self._credentials(file)  # No file: the service account's.
        async with contextlib.aclosing(KubeClient(credentials)) as client:
            yield client

    async def reach(self, scope: Scope, cluster: KubeClient) -> Scope:
        """What can be listed of it with the user's own rights."""
        with contextlib.suppress(GpubusError):  # The list that follows then names the cause.
            if scope.namespace is None and not await _may_list_all_pods(cluster):
                return await self.own(scope)
        return scope

    async def own(self, scope: Scope) -> Scope:
        """Only the server can tell a tenant which namespaces are theirs."""
        with contextlib.suppress(GpubusError):
            if scope.namespace is None:
                return Scope(None, tuple((await (await self.server()).rights()).namespaces or ()))
        return scope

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

    async def _credentials(self, file: Path | None) -> Credentials:
        own = await load_credentials(file, self.context)
        if self.as_user and not self.as_user.isprintable():
            raise UsageError(f"--as: {self.as_user[:60]!r} is no user's name; check it")
        other = (("Impersonate-User", self.as_user or ""),)
        return replace(own, impersonation=other) if self.as_user else own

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
            raise with_cure(error, VIEWER_ACCOUNT) from error
        hook = next((each.client_config for each in registration.webhooks), ClientConfig())
        if url := (registration.metadata.annotations or {}).get(SERVER_ANNOTATION):
            if not hook.url or await _may_list_all_pods(client):
                return ServerClient(url, SYSTEM_TLS)
            # The webhook's port checks its callers, and so gives a tenant's view.
            tls = ssl.create_default_context(cadata=hook.ca_bundle.decode() or None)
            direct = ServerClient(f"https://{urlsplit(hook.url).netloc}", tls)
            return Tokens(credentials, direct, account, None).client()
    if (service := hook.service) is None:
        raise GpubusError("the webhook gpubus names no Service; give --server URL")
    name = f"https:{service.name}:{service.port}"
    proxied = ServerClient(
        f"{credentials.server}/api/v1/namespaces/{service.namespace}/services/{name}/proxy",
        credentials.tls,
        credentials.server_name,
        cure="run `gpubus doctor`",
        proxy=credentials.proxy,
        impersonation=credentials.impersonation,
    )
    return Tokens(credentials, proxied, account, service.namespace).client()


async def _may_list_all_pods(client: KubeClient) -> bool:
    with ignoring(HTTPStatus.FORBIDDEN):
        await client.call("GET", "/api/v1/pods", params={"limit": "1"})
        return True
    return False
