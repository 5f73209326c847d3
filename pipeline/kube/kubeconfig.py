"""The context that kubectl would use. Reading it runs no credential plugin.

kubernetes-asyncio's merger takes 0.2 s to import, and lets the last file choose the context.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from pipeline.errors import UsageError, describe

_FILES = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_Settings = dict[str, Any]


class Context(NamedTuple):
    """Settings by their names in the file, with every path absolute and no empty value."""

    namespace: str | None
    cluster: _Settings
    user: _Settings


class _Choice(Struct):
    cluster: str | None = None
    user: str | None = None
    namespace: str | None = None


class _Entry(Struct):
    name: str
    context: _Choice | None = None
    cluster: _Settings | None = None
    user: _Settings | None = None


class _Config(Struct, rename="kebab"):
    current_context: str | None = None
    contexts: list[_Entry] | None = None
    clusters: list[_Entry] | None = None
    users: list[_Entry] | None = None


def current_context(files: Path, name: str | None) -> Context:
    """`files` may be a list, as in KUBECONFIG. The first to give a name or a setting wins.

    `name` is kubectl's `--context`.
    """
    paths = [Path(each).expanduser() for each in str(files).split(os.pathsep) if each]
    configs = [_read(path) for path in paths if path.exists()]
    known = [entry.name for config in configs for entry in config.contexts or ()]
    if name and name not in known:
        raise UsageError(
            f"--context: {files} has no context {name!r}; it has {', '.join(known) or 'none'}"
        )
    current = name or next(filter(None, (config.current_context for config in configs)), None)
    choice = _first(current, (config.contexts for config in configs)).context or _Choice()
    return Context(
        choice.namespace or None,
        _first(choice.cluster, (config.clusters for config in configs)).cluster or {},
        _first(choice.user, (config.users for config in configs)).user or {},
    )


def unusable(files: Path, error: Exception) -> UsageError:
    return UsageError(
        f"--kubeconfig: cannot use {files} ({describe(error)}); give a file that works with kubectl"
    )


def _first(name: str | None, lists: Iterable[list[_Entry] | None]) -> _Entry:
    named = (entry for entries in lists for entry in entries or () if entry.name == name)
    return next(named, _Entry(""))


def _read(path: Path) -> _Config:
    try:
        config: _Config = msgspec.yaml.decode(path.read_bytes(), type=_Config | None) or _Config()
        folder = path.absolute().parent
        for entry in [*(config.clusters or ()), *(config.users or ())]:
            entry.cluster = _absolute(entry.cluster, folder)
            entry.user = _absolute(entry.user, folder)
    except (OSError, msgspec.DecodeError) as error:
        raise unusable(path, error) from error
    return config


def _absolute(settings: _Settings | None, folder: Path) -> _Settings:
    """A relative path starts at the folder of the file that holds it."""
    given = {key: value for key, value in (settings or {}).items() if value}
    given |= {key: str(folder / str(given[key])) for key in _FILES if key in given}
    if isinstance(plugin := given.get("exec"), dict) and os.sep in str(plugin.get("command")):
        given["exec"] = plugin | {"command": str(folder / str(plugin["command"]))}
    return given
