"""Writes to a Node."""

from collections.abc import Mapping
from urllib.parse import quote

from pipeline.kube.client import KubeClient


async def annotate_node(
    client: KubeClient, node: str, annotations: Mapping[str, str | None]
) -> None:
    """None removes an annotation."""
    patch = {"metadata": {"annotations": annotations}}
    await client.call("PATCH", f"/api/v1/nodes/{quote(node, safe='')}", patch)
