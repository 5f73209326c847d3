"""Reaching a cluster and its server."""
