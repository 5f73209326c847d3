"""The namespace that kubectl would use. Reading it runs no credential plugin."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct

from pipeline.errors import UsageError, describe


class _Settings(Struct):
    namespace: str | None = None


class _Context(Struct):
    name: str
    context: _Settings | None = None


class _Config(Struct, rename="kebab"):
    current_context: str | None = None
    contexts: list[_Context] | None = None


def context_namespace(files: Path) -> str | None:
    """`files` may be a list, as in KUBECONFIG. The first to give a setting wins."""
    paths = [Path(name) for name in str(files).split(os.pathsep) if name]
    configs = [_read(path) for path in paths if path.exists()]
    current = next(filter(None, (config.current_context for config in configs)), None)
    found = (each for config in configs for each in config.contexts or () if each.name == current)
    return next((each.context and each.context.namespace for each in found), None) or None


def _read(path: Path) -> _Config:
    try:
        config: _Config | None = msgspec.yaml.decode(path.read_bytes(), type=_Config | None)
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(
            f"--kubeconfig: cannot use {path} ({describe(error)}); "
            "give a file that works with kubectl"
        ) from error
    return config or _Config()
