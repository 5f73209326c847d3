"""Reaching a cluster and its server."""

from gpubus.client.server import ServerClient, T, fetch, fetch_node

__all__ = ["ServerClient", "T", "fetch", "fetch_node"]
