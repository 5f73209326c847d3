"""A CDI spec for each ticket, which gives one container its cards. Every call blocks."""

import contextlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct

from agents.delivery.host import Host
from agents.errors import ReadError

KIND = "gpubus.io/ticket"
_PREFIX = "gpubus.io-ticket-"
VERSION = "0.5.0"
"""Of CDI, for edits that are all our own."""

Edits = dict[str, Any]
"""What a runtime adds to a container. Fields that we do not know are passed on as they are."""


class _Device(Struct, rename="camel"):
    name: str
    container_edits: Edits = {}


class _Source(Struct, rename="camel"):
    cdi_version: str
    kind: str
    devices: tuple[_Device, ...]
    container_edits: Edits = {}


def mount(inside: str, outside: str, *, read_only: bool = False) -> Edits:
    options = ["rbind", "rprivate", "ro" if read_only else "rw"]
    return {"containerPath": inside, "hostPath": outside, "options": options}


class TicketSpecs:
    """One CDI device cannot refer to another, so a ticket has a copy of its cards' edits."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._parsed: dict[Path, tuple[bytes, _Source | None]] = {}

    def copied(
        self, folders: Sequence[str], kind: str, names: Iterable[str]
    ) -> tuple[str, list[Edits]]:
        """The version of CDI that these devices need, and their edits. A later folder wins."""
        files = (
            file
            for folder in folders
            for file in sorted((self._host / folder).glob("*"))
            if file.suffix in (".json", ".yaml") and not file.name.startswith(_PREFIX)
        )
        self._parsed = {file: self._read(file) for file in files}
        sources = [each for _, each in self._parsed.values() if each and each.kind == kind]
        found = {device.name: (source, device) for source in sources for device in source.devices}
        versions, edits = [], []
        for name in names:
            if name not in found:
                raise ReadError(
                    f"no CDI spec in {', '.join(folders)} has {kind}={name}; generate one that "
                    "names devices by UUID"
                )
            source, device = found[name]
            versions.append(source.cdi_version)
            edits += [source.container_edits, device.container_edits]
        return max(versions), edits

    def write(self, folder: str, ticket: str, version: str, edits: Iterable[Edits]) -> None:
        device = {"name": ticket, "containerEdits": _merged(edits)}
        text = json.dumps({"cdiVersion": version, "kind": KIND, "devices": [device]})
        file = self._host / f"{folder}/{_PREFIX}{ticket}.json"
        # The runtime reads every spec again whenever one is written.
        if not (file.exists() and file.read_text() == text):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.with_suffix(".new").write_text(text)
            file.with_suffix(".new").replace(file)

    def files(self, folders: Collection[str]) -> dict[Path, str]:
        """The ticket in each of our files."""
        found = (file for folder in folders for file in (self._host / folder).glob(f"{_PREFIX}*"))
        return {file: file.stem.removeprefix(_PREFIX) for file in found}

    def _read(self, file: Path) -> tuple[bytes, _Source | None]:
        text = b""
        with contextlib.suppress(OSError, ValueError, yaml.YAMLError):  # The runtime skips it too.
            text = (self._host / f"/{file.relative_to(self._host.root)}").read_bytes()
            if (known := self._parsed.get(file)) and known[0] == text:
                return known
            data = json.loads(text) if file.suffix == ".json" else yaml.safe_load(text)
            return text, msgspec.convert(data, _Source)
        return text, None


def _merged(all_edits: Iterable[Mapping[str, Any]]) -> Edits:
    merged: Edits = {}
    for edits in all_edits:
        for key, value in edits.items():
            if isinstance(value, list):
                items = merged.setdefault(key, [])
                items += [item for item in value if item not in items]
            elif value is not None:
                merged[key] = value
    # Programs differ on which of two values counts.
    variables = {text.partition("=")[0]: text for text in merged.get("env", ())}
    return merged | {"env": list(variables.values())}
