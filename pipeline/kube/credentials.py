"""Where the API server is, and who we are to it."""

import contextlib
import os
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

from pipeline.errors import UsageError
from pipeline.kube.kubeconfig import current_context, unusable
from pipeline.kube.login import Login
from pipeline.tls import trusting

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TOKEN_REREAD_S = 60


@dataclass(frozen=True)
class Credentials:
    server: str
    tls: ssl.SSLContext
    authorization: Callable[[], Awaitable[str | None]]
    """Gives the header's present value, since tokens rotate."""
    server_name: str | None = None
    proxy: str | None = None
    impersonation: tuple[tuple[str, str], ...] = ()
    """Headers for every call, from a kubeconfig's `as`."""
    forget: Callable[[], None] = lambda: None
    """To be called on a 401, so that the next call logs in again."""


async def load_credentials(kubeconfig: Path | None, context_name: str | None = None) -> Credentials:
    """From the given file, or else the pod's service account. No default file is ever read."""
    if kubeconfig is None:
        return in_cluster_credentials(SERVICE_ACCOUNT)
    context = current_context(kubeconfig, context_name)
    try:
        if os.pathsep not in str(kubeconfig):  # Only in a list may a file be missing.
            kubeconfig.stat()
        if "server" not in context.cluster:
            raise ValueError("it has no current context that names a cluster with a server")
        server = context.cluster["server"].rstrip("/")
        proxy = context.cluster.get("proxy-url") or _proxy_of_the_environment(server)
        impersonation = tuple(_impersonation(context.user))
        await (login := Login(context)).start()
    except Exception as error:  # A misshapen file can cause any error.
        raise unusable(kubeconfig, error) from error
    if proxy and not proxy.startswith(("http://", "https://")):
        raise UsageError(
            f"the proxy for {server} is not an HTTP proxy, the only kind that gpubus can use; "
            "give one in proxy-url or HTTPS_PROXY, or list the server in NO_PROXY"
        )
    name = context.cluster.get("tls-server-name")
    return Credentials(
        server, login.tls, login.authorization, name, proxy, impersonation, login.forget
    )


def _proxy_of_the_environment(server: str) -> str | None:
    """The proxy by kubectl's rules: none for loopback, and NO_PROXY may list networks."""
    url, proxies = urlsplit(server), getproxies()
    if url.hostname == "localhost" or proxy_bypass(url.netloc):
        return None
    for network in ["127.0.0.0/8", "::1", *proxies.get("no", "").split(",")]:
        with contextlib.suppress(ValueError):
            if ip_address(url.hostname or "") in ip_network(network.strip(), strict=False):
                return None
    proxy = proxies.get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _impersonation(user: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, header in (("as", "Impersonate-User"), ("as-uid", "Impersonate-Uid")):
        if key in user:
            yield header, str(user[key])
    for group in user.get("as-groups", ()):
        yield "Impersonate-Group", str(group)
    for key, values in user.get("as-user-extra", {}).items():
        for value in values:
            yield f"Impersonate-Extra-{quote(key, safe='')}", str(value)


def in_cluster_credentials(account: Path) -> Credentials:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    if not host or not (account / "token").exists():
        raise UsageError("no service account is mounted here; pass --kubeconfig FILE")
    token, read_at = "", -float("inf")

    async def authorization() -> str:
        nonlocal token, read_at
        if time.monotonic() - read_at > _TOKEN_REREAD_S:
            token, read_at = (account / "token").read_text().strip(), time.monotonic()
        return f"Bearer {token}"

    address = f"[{host}]" if ":" in host else host
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    tls = trusting(account / "ca.crt")
    return Credentials(f"https://{address}:{port}", tls, authorization)
