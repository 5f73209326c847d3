"""Raw calls to the API server. Generated model classes cost ten times the CPU per event."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import quote, urlsplit

import aiohttp
from aiohttp.http import HttpProcessingError
from msgspec import Struct

from pipeline.errors import GpubusError, describe
from pipeline.events import MalformedError, decode, encode
from pipeline.kube.credentials import Credentials, load_credentials
from pipeline.kube.objects import Pod

T = TypeVar("T")

TIMEOUT_S = 15.0


class ApiError(GpubusError):
    """A call failed. `status` is None if no answer came, so its effect is unknown."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Status(Struct):
    code: int = 0
    message: str = ""


def pod_path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}"


class KubeClient:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=credentials.tls, limit=64),
            headers={"User-Agent": "gpubus", "Accept": "application/json"},
            read_bufsize=2**22,  # A watch event is one line, and an object may be 1.5 MiB.
        )

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, kubeconfig: Path | None) -> AsyncIterator[Self]:
        async with contextlib.aclosing(cls(await load_credentials(kubeconfig))) as client:
            yield client

    async def aclose(self) -> None:
        await self._session.close()

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Mapping[str, str] | None = None,
        timeout_s: float = TIMEOUT_S,
        strategic: bool = False,
    ) -> bytes:
        """The body of a successful reply. A PATCH is a JSON merge patch, or a `strategic` one."""
        patch = "strategic-merge-patch+json" if strategic else "merge-patch+json"
        kind = patch if method == "PATCH" else "json"
        timeout = aiohttp.ClientTimeout(total=timeout_s)
        async with self._request(method, path, body, params, timeout, kind) as response:
            return await response.read()

    async def lines(
        self, path: str, params: Mapping[str, str], *, silence_s: float
    ) -> AsyncGenerator[bytes]:
        """The lines of a streamed reply."""
        timeout = aiohttp.ClientTimeout(connect=TIMEOUT_S, sock_read=silence_s)
        async with self._request("GET", path, None, params, timeout) as response:
            async for line in response.content:
                yield line

    async def own_address(self) -> str:
        """The address from which this machine reaches the API server. Nothing is sent."""
        peer = urlsplit(self._credentials.server).hostname or "", 443
        async with asyncio.timeout(TIMEOUT_S):
            route, _ = await asyncio.get_running_loop().create_datagram_endpoint(
                asyncio.DatagramProtocol, remote_addr=peer
            )
        with contextlib.closing(route):
            return str(route.get_extra_info("sockname")[0])

    async def read_pod(self, namespace: str, name: str, uid: str) -> Pod | None:
        """The pod as it is now, or None if it is gone, even if another has its name."""
        try:
            pod = await read_object(self, pod_path(namespace, name), Pod)
        except MalformedError as error:
            raise ApiError(f"the API server's reply is not a pod: {error}") from error
        return pod if pod and pod.metadata.uid == uid else None

    @contextlib.asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        body: object,
        params: Mapping[str, str] | None,
        timeout: aiohttp.ClientTimeout,
        kind: str = "json",
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        credentials = self._credentials
        headers = {"Content-Type": f"application/{kind}"}
        try:
            if authorization := await credentials.authorization():
                headers["Authorization"] = authorization
            async with self._session.request(
                method,
                credentials.server + path,
                data=None if body is None else encode(body),
                params=params,
                headers=[*headers.items(), *credentials.impersonation],
                proxy=credentials.proxy,
                timeout=timeout,
                server_hostname=credentials.server_name,
            ) as response:
                if response.status == 401:
                    credentials.forget()
                if response.status >= 300:
                    raise ApiError(_refusal(response, await response.read()), response.status)
                yield response
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise ApiError(
                f"no answer from the API server at {credentials.server} ({describe(error)})"
            ) from error


async def read_object(client: KubeClient, path: str, kind: type[T]) -> T | None:
    """The object, or None if there is none. Raises ApiError or MalformedError."""
    try:
        return decode(await client.call("GET", path), kind)
    except ApiError as error:
        if error.status != 404:
            raise
        return None


def _refusal(response: aiohttp.ClientResponse, body: bytes) -> str:
    try:
        message = decode(body, Status).message
    except MalformedError:
        message = ""
    return f"the API server answered {response.status}: {message or response.reason}"
