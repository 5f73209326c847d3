"""Calls from the command to a gpubus server."""

import contextlib
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlencode

import aiohttp
from aiohttp.http import HttpProcessingError
from msgspec import Struct

from consumers.api.items import Listing, NodeItem, OwnRights, PodItem
from consumers.explain.free_model import FreeModel
from pipeline.errors import GpubusError, UsageError, describe
from pipeline.events import MalformedError, decode, encode
from pipeline.tokens import VIEWER_ACCOUNT

T = TypeVar("T")


class DeniedError(GpubusError):
    """The caller lacks the right, which says nothing of the server's health."""


class _Refusal(Struct):
    error: str = ""
    message: str = ""
    """From the API server, if the call went through it."""


def within(path: str, namespace: str | None) -> str:
    """The server refuses a namespace that is not the caller's, which would look empty otherwise."""
    return f"{path}?{urlencode({'namespace': namespace})}" if namespace else path


async def _no_headers() -> Mapping[str, str]:
    return {}


def _json(body: object) -> aiohttp.BytesPayload:
    return aiohttp.BytesPayload(encode(body), content_type="application/json")


@dataclass(frozen=True)
class ServerClient:
    """Any failure is an error, so that none passes for an empty answer."""

    url: str
    tls: ssl.SSLContext | bool = True
    server_name: str | None = None
    headers: Callable[[], Awaitable[Mapping[str, str]]] = _no_headers
    cure: str = "check --server"
    proxy: str | None = None
    impersonation: tuple[tuple[str, str], ...] = ()
    forget: Callable[[], None] = lambda: None
    """It is called on a 401, so that the next call has a new token."""

    async def fetch(
        self, path: str, kind: type[T], body: object = None, *, timeout_s: float = 30
    ) -> T:
        """GET, or POST the body. The path may have a query."""
        timeout = aiohttp.ClientTimeout(total=timeout_s, connect=5)
        async with self._request(path, body, timeout) as response:
            return decode(await response.read(), kind)

    async def stream(self, path: str, *, silence_s: float) -> AsyncIterator[bytes]:
        """GET a long reply, in pieces. One that is cut short is an error."""
        timeout = aiohttp.ClientTimeout(connect=5, sock_read=silence_s)
        async with self._request(path, None, timeout) as response:
            async for piece in response.content.iter_any():
                yield piece

    async def nodes(self) -> list[NodeItem]:
        return (await self.fetch("/v1/nodes", Listing[NodeItem])).items

    async def pods(self, namespace: str | None = None) -> list[PodItem]:
        return (await self.fetch(within("/v1/pods", namespace), Listing[PodItem])).items

    async def rights(self) -> OwnRights:
        return await self.fetch("/v1/rights", OwnRights)

    async def free(self) -> list[FreeModel]:
        return (await self.fetch("/v1/free", Listing[FreeModel])).items

    async def node(self, name: str) -> NodeItem:
        return (await self.nodes_named([name]))[0]

    async def nodes_named(self, names: Collection[str]) -> list[NodeItem]:
        """Each once, in the order of the names."""
        known = {node.name: node for node in await self.nodes()}
        if missing := " or ".join(repr(name) for name in names if name not in known):
            raise GpubusError(f"no GPU node is named {missing}; `gpubus top node` lists them")
        return [known[name] for name in dict.fromkeys(names)]

    @contextlib.asynccontextmanager
    async def _request(
        self, path: str, body: object, timeout: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, status = self.url + path.partition("?")[0], 0
        try:
            async with aiohttp.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=None if body is None else _json(body),
                headers=[*(await self.headers()).items(), *self.impersonation],
                proxy=self.proxy,
                timeout=timeout,
                ssl=self.tls,
                server_hostname=self.server_name,
            ) as response:
                if (status := response.status) == 401:
                    self.forget()
                if status != 200:
                    raise self._refusal(status, decode(await response.read(), _Refusal))
                yield response
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as cause:
            raise UsageError(
                f"--server: {url!r} is not a URL; write it as http://host:8080"
            ) from cause
        except (aiohttp.ClientError, HttpProcessingError, OSError) as cause:
            raise GpubusError(
                f"no answer from {url} ({describe(cause)}); check that it runs, and {self.cure}"
            ) from cause
        except MalformedError as cause:
            raise GpubusError(
                f"{url} did not answer as gpubus does (status {status}); {self.cure}"
            ) from cause

    def _refusal(self, status: int, refusal: _Refusal) -> Exception:
        if not (text := refusal.error or refusal.message):
            return MalformedError("it gives no cause")
        if status == 403:
            cure = f"ask an administrator for the role {VIEWER_ACCOUNT}"
            return DeniedError(text if refusal.error else f"{self.url}: {text}; {cure}")
        if status == 400:
            return UsageError(text)
        if refusal.error:
            return GpubusError(text if status == 404 else f"{self.url}: {text}")
        return GpubusError(f"{self.url}: {text}; {self.cure}")
