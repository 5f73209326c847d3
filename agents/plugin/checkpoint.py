"""The kubelet's record of the answers that it was given. It is only ever read."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from msgspec import Struct, field

from agents.errors import ReadError
from agents.plugin.offers import TICKET
from agents.plugin.wire import wire
from pipeline.errors import describe
from pipeline.events import MalformedError, decode
from pipeline.manifests import GPUSHARE_MEMORY, GpushareUnit
from pipeline.request import GPU_RESOURCE

FILE_NAME = "kubelet_internal_checkpoint"


class Entry(NamedTuple):
    """One container that has been answered."""

    pod_uid: str
    container: str
    device_ids: frozenset[str]
    env: dict[str, str]
    mounts: Mapping[str, str] = {}
    """Those that its ticket was exchanged for."""

    @property
    def key(self) -> tuple[str, str]:
        return self.pod_uid, self.container

    @property
    def ticket(self) -> str | None:
        return self.env.get(TICKET)


class _Entry(Struct, rename="pascal"):
    pod_uid: str = field(name="PodUID")
    ids_by_numa_node: dict[str, list[str]] = field(name="DeviceIDs")
    container_name: str
    resource_name: str
    alloc_resp: bytes | None


class _Data(Struct, rename="pascal"):
    pod_device_entries: list[_Entry] | None
    registered_devices: dict[str, list[str] | None] | None = None


class _File(Struct, rename="pascal"):
    data: _Data


def knows_resource(folder: Path, resource: str) -> bool:
    """Whether the kubelet remembers a plugin for it, or a container that one served."""
    with contextlib.suppress(OSError, MalformedError):  # The hand-over reports such a file.
        data = decode((folder / FILE_NAME).read_bytes(), _File).data
        served = {entry.resource_name for entry in data.pod_device_entries or ()}
        return resource in served or resource in (data.registered_devices or ())
    return False


def gpushare_unit(folder: Path) -> GpushareUnit:
    """The unit of gpushare's plugin in the checkpoint. Only MiB gives a card 1,024 devices."""
    with contextlib.suppress(OSError, MalformedError):
        registered = decode((folder / FILE_NAME).read_bytes(), _File).data.registered_devices or {}
        if any(each.endswith("-_-1023") for each in registered.get(GPUSHARE_MEMORY) or ()):
            return "MiB"
    return "GiB"


def read_checkpoint(folder: Path, resource: str = GPU_RESOURCE) -> list[Entry]:
    """Blocks. The entries of pods that have ended stay until the kubelet's next write."""
    path = folder / FILE_NAME
    try:
        return [
            Entry(
                entry.pod_uid,
                entry.container_name,
                frozenset().union(*entry.ids_by_numa_node.values()),
                {v.key: v.value for v in wire.Answer.FromString(entry.alloc_resp or b"").envs},
            )
            for entry in decode(path.read_bytes(), _File).data.pod_device_entries or ()
            if entry.resource_name == resource
        ]
    except FileNotFoundError:
        return []
    except (OSError, MalformedError, DecodeError) as error:
        raise ReadError(
            f"cannot read {path} ({describe(error)}); check that the agent may read it and "
            "supports this kubelet's version"
        ) from error
