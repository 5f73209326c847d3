"""Following the scheduler's work through a watch of the pods."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Collection

from pipeline.errors import GpubusError
from pipeline.kube.client import KubeClient
from pipeline.kube.objects import Pod
from pipeline.kube.watch import Watcher

PODS = "/api/v1/namespaces/default/pods"


class Progress:
    def __init__(self) -> None:
        self.decided: set[str] = set()
        """Bound, or turned away at least once."""
        self.bound: dict[str, float] = {}
        """When the watch showed each so, by UID."""
        self.first_bind = self.last_bind = time.monotonic()
        self.watching = False

    def seen(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        if pod.spec.node_name and uid not in self.bound:
            self.last_bind = time.monotonic()
            self.first_bind = self.first_bind if self.bound else self.last_bind
            self.bound[uid] = self.last_bind
        if pod.spec.node_name or pod.status.conditions:
            self.decided.add(uid)

    def gone(self, pod: Pod) -> None:
        """A pod that was bound stays counted."""

    def listed(self, uids: set[str], started_at: float) -> None:
        self.watching = True

    async def binds(self, uids: Collection[str]) -> list[float]:
        """Waits until these are bound. Returns the times, in order."""
        await until(lambda: all(uid in self.bound for uid in uids), "the last bind")
        return sorted(self.bound[uid] for uid in uids)


@contextlib.asynccontextmanager
async def watched(client: KubeClient, progress: Progress | None = None) -> AsyncIterator[Progress]:
    progress = progress or Progress()
    watching = asyncio.create_task(Watcher(client, "/api/v1/pods", Pod, progress).run())
    try:
        await until(lambda: progress.watching, "the pod list")
        yield progress
    finally:
        watching.cancel()


async def until(done: Callable[[], bool], what: str, limit_s: float = 600) -> None:
    deadline = time.monotonic() + limit_s
    while not done():
        if time.monotonic() > deadline:
            raise GpubusError(f"gave up waiting for {what} after {limit_s:g} s")
        await asyncio.sleep(0.02)
