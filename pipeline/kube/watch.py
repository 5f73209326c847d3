"""List, then watch, for ever."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Raw, Struct, field

from pipeline.events import MalformedError, decode
from pipeline.kube.client import ApiError, KubeClient, Status
from pipeline.kube.objects import Metadata, Named
from pipeline.tasks import Outage


class _Object(Protocol):
    metadata: Metadata


T = TypeVar("T", bound=_Object)
Item = TypeVar("Item")
T_contra = TypeVar("T_contra", contravariant=True)

LIVE_PODS = "status.phase!=Succeeded,status.phase!=Failed"
_PAGE = 500
_WATCH_S = 60
_GONE, _NO_SUCH_KIND, _FORBIDDEN = 410, 404, 403
_LOOK_AGAIN_S = 5
_RESUME_WITHIN_S, _LIST_WITHIN_S = 1, 5


class Sink(Protocol[T_contra]):
    def seen(self, item: T_contra, /) -> None:
        """The object exists, in this state."""

    def gone(self, item: T_contra, /) -> None:
        """The object was deleted, or no longer matches the selector."""

    def listed(self, uids: set[str], started_at: float, /) -> None:
        """A list has ended. What existed at `started_at` (monotonic) and is not here is gone."""


@dataclass
class Callbacks(Generic[Item]):
    """A `Sink` made of three functions."""

    seen: Callable[[Item], Any]
    gone: Callable[[Item], Any]
    listed: Callable[[set[str], float], Any]


class _Breaks(Protocol):
    def broke(self, at: float) -> None:
        """From this time of day on, the sink is behind."""

    def mended(self, at: float, *, listed: bool) -> None:
        """The watch works again. If it had to list, it may have missed changes."""


class _ListMeta(Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = field(default="", name="continue")


class Page(Struct, Generic[Item]):
    metadata: _ListMeta
    items: list[Item] | None = None


class _Event(Struct):
    type: str
    object: Raw


async def pages(
    client: KubeClient, path: str, kind: type[Item], selector: Mapping[str, str]
) -> AsyncGenerator[Page[Item]]:
    """A consistent list, a page at a time so that memory stays bounded."""
    page_kind: Any = Page[kind]  # type: ignore[valid-type]

    def fetch(token: str) -> asyncio.Task[bytes]:
        params = {**selector, "limit": str(_PAGE), "continue": token}
        return asyncio.create_task(client.call("GET", path, params=params, timeout_s=60))

    fetching = fetch("")
    try:
        while True:
            page: Page[Item] = decode(await fetching, page_kind)
            if not page.metadata.next_page:
                break
            # Let the request leave, so that the API server works while the caller does.
            fetching = fetch(page.metadata.next_page)
            await asyncio.sleep(0.001)
            yield page
    finally:
        fetching.cancel()
    yield page


async def list_of(
    client: KubeClient, path: str, kind: type[Item], selector: Mapping[str, str] | None = None
) -> list[Item]:
    found = pages(client, path, kind, selector or {})
    return [item async for page in found for item in page.items or ()]


async def list_all(client: KubeClient, path: str, fields: str = "") -> list[Raw]:
    return await list_of(client, path, Raw, {"fieldSelector": fields})


async def namespace_labels(client: KubeClient, name: str) -> dict[str, str]:
    """Empty if there is no such namespace."""
    selector = {"fieldSelector": f"metadata.name={name}"}
    found = await list_of(client, "/api/v1/namespaces", Named, selector)
    return next((each.metadata.labels or {} for each in found), {})


@dataclass(eq=False)
class Watcher(Generic[T]):
    """Keeps a sink up to date with one kind of object, through every outage."""

    client: KubeClient
    path: str
    kind: type[T]
    sink: Sink[T]
    fields: str = ""
    optional: bool = False
    """The cluster may lack such a kind, or get it later. Meanwhile it has no objects."""
    breaks: _Breaks | None = None
    forbidden: Callable[[], None] = lambda: None
    """Is called whenever we are not allowed to read. The sink keeps what it has."""
    absent: Callable[[], None] = lambda: None
    """Is called whenever an optional kind turns out not to exist."""

    def __post_init__(self) -> None:
        self._broken = False
        self._selector = {"fieldSelector": self.fields} if self.fields else {}
        self._version = ""
        self.outage = Outage(__name__, f"watching {self.path}")

    async def run(self) -> None:
        pause = 0.1
        while True:
            resuming = bool(self._version)
            try:
                if not resuming:
                    await self.list_once()
                await self._watch()
                pause = 0.1
            except (ApiError, MalformedError) as error:
                self._broken = True
                if self.breaks:
                    self.breaks.broke(time.time())
                # After a lost connection or a 429 the watch resumes. Other errors need a list.
                if not isinstance(error, ApiError) or error.status not in (None, 429):
                    self._version = ""
                    pause = 0.1 if resuming else pause  # No list has failed yet.
                if isinstance(error, ApiError) and error.status == _FORBIDDEN:
                    self.forbidden()
                if self.optional and isinstance(error, ApiError) and error.status == _NO_SUCH_KIND:
                    self.sink.listed(set(), time.monotonic())
                    self.absent()
                    await asyncio.sleep(_LOOK_AGAIN_S)
                elif not isinstance(error, ApiError) or error.status != _GONE:
                    self.outage.failed(str(error))
                pause = min(2 * pause, _RESUME_WITHIN_S if self._version else _LIST_WITHIN_S)
            await asyncio.sleep(pause)

    async def list_once(self) -> None:
        """Bring the sink up to date with a consistent list."""
        started_at = time.monotonic()
        uids = set()
        async for page in pages(self.client, self.path, self.kind, self._selector):
            for item in page.items or ():
                uids.add(item.metadata.uid)
                self.sink.seen(item)
        self.sink.listed(uids, started_at)
        self._version = page.metadata.resource_version
        self._follows(listed=True)

    async def _watch(self) -> None:
        params = self._selector | {
            "watch": "true",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_S),
        }
        lines = self.client.lines(self.path, params, silence_s=_WATCH_S + 10)
        async with contextlib.aclosing(lines):
            async for line in lines:
                self._apply(decode(line, _Event))
                self._follows(listed=False)
        self._follows(listed=False)  # A quiet watch may end with no line at all.

    def _follows(self, *, listed: bool) -> None:
        self.outage.over()
        if self._broken and self.breaks:
            self.breaks.mended(time.time(), listed=listed)
        self._broken = False

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            status = decode(event.object, Status)
            raise ApiError(f"the watch ended: {status.message}", status.code)
        if event.type == "BOOKMARK":  # Its object is an empty shell, with nulls for lists.
            self._version = decode(event.object, Named).metadata.resource_version
            return
        item = decode(event.object, self.kind)
        if event.type == "DELETED":
            self.sink.gone(item)
        else:
            self.sink.seen(item)
        self._version = item.metadata.resource_version
