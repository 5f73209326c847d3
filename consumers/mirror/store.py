"""The objects of one kind in the mirror's namespace, as the API server last showed them."""

from http import HTTPStatus
from urllib.parse import quote

from consumers.compat.resources import Json
from consumers.metrics import Metrics
from consumers.mirror.rate_limit import RateLimiter
from pipeline.events import decode
from pipeline.kube.client import ApiError, KubeClient, read_object
from pipeline.kube.watch import pages

_OVERTAKEN = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


class OvertakenError(Exception):
    """Someone else changed the object, so nothing was written. It has been read again."""


class Store:
    """Every write names the version that it replaces, so it never lands on another's object."""

    def __init__(
        self, client: KubeClient, path: str, limiter: RateLimiter, metrics: Metrics
    ) -> None:
        self.objects: dict[str, Json] = {}
        self._client = client
        self._path = path
        self._limiter = limiter
        self._writes = metrics.mirror_writes

    async def load(self) -> None:
        self.objects = {}
        async for page in pages(self._client, self._path, Json, {}):
            for item in page.items or ():
                self._keep(item)

    async def save(self, manifest: Json, subresource: str = "") -> Json:
        """Create or replace. Others' labels, annotations and finalizers stay."""
        name, metadata = manifest["metadata"]["name"], manifest["metadata"]
        if (stored := self.objects.get(name)) is None:
            return self._keep(decode(await self._write("POST", name, self._path, manifest), Json))
        labels = stored["metadata"].get("labels", {}) | metadata.get("labels", {})
        manifest = manifest | {"metadata": stored["metadata"] | metadata | {"labels": labels}}
        reply = await self._write("PUT", name, self._path_of(name) + subresource, manifest)
        return self._keep(decode(reply, Json))

    async def remove(self, name: str) -> None:
        if stored := self.objects.get(name):
            options = {"preconditions": {"uid": stored["metadata"]["uid"]}}
            await self._write("DELETE", name, self._path_of(name), options)
            del self.objects[name]

    async def _write(self, method: str, name: str, path: str, body: Json) -> bytes:
        await self._limiter.turn()
        try:
            reply = await self._client.call(method, path, body)
        except ApiError as error:
            # A create that is not found lacks its namespace or its definition.
            if error.status not in _OVERTAKEN or (method, error.status) == ("POST", 404):
                self._writes.labels("failed").inc()
                raise
            self._writes.labels("conflict").inc()
            await self._reread(name)
            raise OvertakenError(name) from error
        self._writes.labels("ok").inc()
        return reply

    async def _reread(self, name: str) -> None:
        if found := await read_object(self._client, self._path_of(name), Json):
            self._keep(found)
        else:
            self.objects.pop(name, None)

    def _keep(self, item: Json) -> Json:
        item["metadata"].pop("managedFields", None)  # A write without them leaves them as they are.
        self.objects[item["metadata"]["name"]] = item
        return item

    def _path_of(self, name: str) -> str:
        return f"{self._path}/{quote(name, safe='')}"
