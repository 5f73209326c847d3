"""Writes to a Node."""

from collections.abc import Mapping
from urllib.parse import quote

from pipeline.kube.client import KubeClient


async def annotate_node(
    client: KubeClient,
    node: str,
    annotations: Mapping[str, str | None],
    *,
    version: str = "",
    dry_run: bool = False,
) -> None:
    """None removes an annotation. Given a version, a Node that has changed since answers 409."""
    metadata = {"annotations": annotations, **({"resourceVersion": version} if version else {})}
    path, params = f"/api/v1/nodes/{quote(node, safe='')}", {"dryRun": "All"} if dry_run else None
    await client.call("PATCH", path, {"metadata": metadata}, params=params)
