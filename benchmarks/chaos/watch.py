"""Feeds the auditor. It never lists again, so no event can pass unjudged."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from benchmarks.audit import Json
from benchmarks.chaos.auditor import Auditor
from benchmarks.chaos.facts import REASONS
from pipeline.errors import GpubusError
from pipeline.events import decode
from pipeline.kube.client import ApiError, KubeClient
from pipeline.tasks import until_first

ALL_PODS = "/api/v1/pods"


async def read_json(client: KubeClient, path: str) -> Json:
    return decode(await client.call("GET", path, timeout_s=60), dict[str, Any])


async def follow_pods(client: KubeClient, auditor: Auditor, version: str) -> None:
    """`version` is that of a list from before the first pod."""

    def pod(kind: str, found: Json) -> None:
        (auditor.gone if kind == "DELETED" else auditor.seen)(found, time.monotonic())

    def event(_: str, found: Json) -> None:
        auditor.evictions.event(found)

    def job(_: str, found: Json) -> None:
        auditor.batch.job_seen(found, time.monotonic())

    await until_first(
        _watch(client, "/apis/batch/v1/jobs", "", version, job),
        _watch(client, ALL_PODS, "", version, pod),
        *(_watch(client, "/api/v1/events", f"reason={why}", version, event) for why in REASONS),
    )


async def _watch(
    client: KubeClient, path: str, selector: str, version: str, tell: Callable[[str, Json], None]
) -> None:
    while True:
        params = {"watch": "true", "resourceVersion": version, "timeoutSeconds": "3600"}
        lines = client.lines(path, params | {"fieldSelector": selector}, silence_s=3610)
        with contextlib.suppress(ApiError):
            async with contextlib.aclosing(lines):
                async for line in lines:
                    event = decode(line, dict[str, Any])
                    kind, found = event["type"], event["object"]
                    if kind == "ERROR":
                        raise GpubusError(f"the audit has a gap, so it proves nothing: {found}")
                    tell(kind, found)
                    version = found["metadata"]["resourceVersion"]
        await asyncio.sleep(0.1)
