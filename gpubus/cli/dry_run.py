"""Tries a file's workloads and pods on the API server, which judges them and stores nothing.

So a plan meets every admission rule of the cluster, and needs to know none of them.
"""

import asyncio
import re
from collections.abc import Collection
from http import HTTPStatus
from itertools import accumulate
from urllib.parse import quote

from msgspec.structs import replace

from consumers.explain.plans import DryRun
from gpubus.client.discovery import Access
from gpubus.inputs.workloads import Json, Manifests
from pipeline.errors import GpubusError
from pipeline.events import MalformedError, decode
from pipeline.kube.client import ApiError, KubeClient
from pipeline.tasks import wait_at_most

_MOST_S = 30.0
_AT_ONCE = 8
_DRY = {"dryRun": "All", "fieldValidation": "Strict"}
_VERSIONS = {"Pod": "v1", "ReplicationController": "v1", "Job": "batch/v1", "CronJob": "batch/v1"}
_VERDICTS = (400, 403, 404, 413, 422)
_PREAMBLE = re.compile(
    r'^the API server answered \d+: (\S+ "[^"]*" is (forbidden|invalid): '
    r'|\w+ in version "\w+" cannot be handled as a \w+: )?'
)


async def dry_runs(access: Access, given: Manifests) -> list[DryRun]:
    """One for each of the file's `makers`, since its replicas are alike."""
    found = [DryRun(unjudged=f"they took over {_MOST_S:g} s")] * len(given.makers)
    firsts = accumulate((count for _, count in given.makers), initial=0)
    left = enumerate(zip(given.makers, firsts, strict=False))

    async def work(client: KubeClient) -> None:
        for at, ((maker, _), first) in left:
            found[at] = await _try(client, maker, given.pods[first], given.names)

    try:
        # As for a write, kubectl's present cluster is not taken for the one of --server.
        async with access.cluster(to_write=True) as client:
            await wait_at_most(_MOST_S, asyncio.gather(*(work(client) for _ in range(_AT_ONCE))))
    except GpubusError as error:
        return [DryRun(unjudged=str(error))] * len(found)
    return found


async def _try(
    client: KubeClient, maker: Json, pod: Json, names: Collection[tuple[str, str]]
) -> DryRun:
    outer = DryRun()
    # One that was read from a cluster has passed, and has fields that no new one may have.
    if maker["kind"] != "Pod" and not maker["metadata"].keys() & {"uid", "resourceVersion"}:
        outer = await _create(client, maker, names)
        if outer.refused:
            return outer
    metadata = dict(pod["metadata"])
    metadata.pop("ownerReferences", None)  # Its owner does not exist.
    metadata["generateName"] = f"{metadata.pop('name')[:200]}-"  # One of that name may be running.
    inner = await _create(client, pod | {"kind": "Pod", "metadata": metadata}, names)
    return replace(inner, unjudged=inner.unjudged or outer.unjudged)


async def _create(client: KubeClient, item: Json, names: Collection[tuple[str, str]]) -> DryRun:
    kind, namespace = item["kind"], quote(item["metadata"]["namespace"], safe="")
    version, plural = _VERSIONS.get(kind, "apps/v1"), f"{kind.lower()}s"
    path = f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/{namespace}/{plural}"
    try:
        stored = decode(await client.call("POST", path, item, params=_DRY), Json)
    except MalformedError as error:
        return DryRun(unjudged=f"the API server's reply is no {kind} ({error})")
    except ApiError as error:
        text = _PREAMBLE.sub("", str(error))
        if error.status == HTTPStatus.CONFLICT and text.endswith("already exists"):
            return DryRun()  # The API server checks the name last, so all else has passed.
        if f'cannot create resource "{plural}"' in text:
            return DryRun(unjudged=f"you may not create {plural} in {namespace}")
        if needed := _not_yet_made(text, names):
            return DryRun(unjudged=f"the file's {needed} does not exist yet")
        if error.status in _VERDICTS or "denied the request" in text:
            return DryRun(refused=text)
        return DryRun(unjudged=str(error))
    metadata = stored.get("metadata", {})
    kept = {key: metadata[key] for key in ("labels", "annotations") if key in metadata}
    return DryRun(stored={"metadata": kept, "spec": stored.get("spec", {})})


def _not_yet_made(refusal: str, names: Collection[tuple[str, str]]) -> str | None:
    """The file's object whose absence it is about, such as a Namespace or a ServiceAccount."""
    missing = re.search(r'(\w+) "([^"]+)" not found|no (\w+) with name (\S+) was found', refusal)
    if missing is None:
        return None
    word, wanted = filter(None, missing.groups())
    alike = (k for k, n in names if n == wanted and word.lower() in (k.lower(), f"{k.lower()}s"))
    return next((f"{kind} {wanted}" for kind in alike), None)
