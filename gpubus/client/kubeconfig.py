"""The namespace that kubectl would use. Reading it runs no credential plugin."""

from pathlib import Path

from pipeline.kube.kubeconfig import current_context


def context_namespace(files: Path, context: str | None = None) -> str | None:
    """`files` may be a list, as in KUBECONFIG."""
    return current_context(files, context).namespace
