"""Makes every Binding of an earlier leader fail, however late it arrives.

A Binding carries the resourceVersion that its pod had while the sender still held the Lease.
So once every unbound GPU pod has been edited, such a call has either landed, and the next list
shows it, or it never will. A pod that still has a gate has never been in a Binding.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from http import HTTPStatus

from consumers.state.pods import wants_gpu
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import Pod
from pipeline.kube.pods import passing, touch
from pipeline.kube.watch import pages

log = logging.getLogger(__name__)

_AT_ONCE = 16
_EDIT_S = 5.0
REFUSED_PATIENCE_S, BUSY_PATIENCE_S = 2.0, 15.0
"""How long to go on while lists succeed, yet no further pod can be edited."""


async def fence(client: KubeClient) -> None:
    """Raises ApiError if it has to be done again."""
    stale = await _unbound(client)
    progress_at = time.monotonic()
    while True:
        queue, stuck = iter(stale.values()), set[str]()
        found = await asyncio.gather(*(_touch_each(client, queue, stuck) for _ in range(_AT_ONCE)))
        if not (errors := [error for each in found for error in each]):
            return
        left = stale.keys() & (await _unbound(client)).keys()
        if len(left) < len(stale):
            stale, progress_at = {key: stale[key] for key in left}, time.monotonic()
        if not stale:
            return
        if time.monotonic() - progress_at >= (BUSY_PATIENCE_S if stuck else REFUSED_PATIENCE_S):
            break
        await asyncio.sleep(1)
    # Say, another webhook forbids edits in one namespace, or hangs. That must not stop the cluster.
    log.warning(
        "%d waiting pod(s) cannot be edited, so only the Lease guards them (%s)",
        len(stale),
        errors[0],
    )


async def _unbound(client: KubeClient) -> dict[tuple[str, str], Pod]:
    found = pages(client, "/api/v1/pods", Pod, {"fieldSelector": "spec.nodeName="})
    return {
        (pod.metadata.uid, pod.metadata.resource_version): pod
        async for page in found
        for pod in page.items or ()
        if wants_gpu(pod) and not (pod.finished or pod.spec.scheduling_gates)
    }


async def _touch_each(client: KubeClient, queue: Iterator[Pod], stuck: set[str]) -> list[ApiError]:
    """`stuck` gathers the namespaces where an edit hung or met a busy server: they wait a round."""
    errors = []
    for pod in queue:
        if pod.metadata.namespace in stuck:
            continue
        try:
            async with asyncio.timeout(_EDIT_S):
                await touch(client, pod.key, pod.metadata.uid)
            continue
        except TimeoutError:
            error = ApiError(f"the edit of {pod.key} got no answer in {_EDIT_S:g} s")
        except ApiError as refusal:
            error = refusal
        if passing(error) or error.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            stuck.add(pod.metadata.namespace)
        if error.status != HTTPStatus.NOT_FOUND:
            errors.append(error)
    return errors
