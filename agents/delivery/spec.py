"""The agent's own CDI spec, which the node's `nvidia-ctk` writes. Every call blocks."""

import logging
import subprocess
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct, field

from agents.delivery.host import Host
from agents.delivery.toolkit import Toolkit
from agents.errors import ReadError
from pipeline.events import MalformedError, decode

log = logging.getLogger(__name__)

KIND = "gpubus.io/gpu"
_FILE_NAME = "gpubus.io-gpu.json"
_TIMEOUT_S = 30
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class _Node(Struct):
    path: str


class _Mount(Struct, rename="camel"):
    host_path: str


class _Edits(Struct, rename="camel"):
    device_nodes: tuple[_Node, ...] = ()
    mounts: tuple[_Mount, ...] = ()


class _Device(Struct, rename="camel"):
    name: str
    container_edits: _Edits = field(default_factory=_Edits)


class _Spec(Struct, rename="camel"):
    devices: tuple[_Device, ...] = ()
    container_edits: _Edits = field(default_factory=_Edits)


class SpecFile:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._spec = _Spec()
        self._made_with: object = None

    def ensure(
        self,
        folder: str,
        toolkit: Toolkit,
        nodes: Mapping[str, Sequence[str]],
        only: Collection[str],
    ) -> None:
        """Write it anew unless it is there and gives each device, by UUID, these nodes.

        A reboot empties its folder, and a new driver's files have other names.
        """
        if toolkit.folder is None:
            raise ReadError("the node has no nvidia-ctk; install NVIDIA's container toolkit there")
        file = self._host / f"{folder}/{_FILE_NAME}"
        made_with = toolkit, (self._host / (toolkit.folder / "nvidia-ctk")).stat().st_mtime_ns
        current = (
            made_with == self._made_with and file.exists() and not self._fault(self._spec, nodes)
        )
        if current or not nodes:
            return
        text = self._generate(toolkit, only)
        try:
            spec = decode(text, _Spec)
        except MalformedError as error:
            raise ReadError(f"nvidia-ctk wrote no CDI spec ({error}); upgrade it") from error
        # The toolkit only warns of what it does not find.
        if fault := self._fault(spec, nodes):
            raise ReadError(f"{fault}; try `nvidia-ctk cdi generate` on the node")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".new").write_bytes(text)
        file.with_suffix(".new").replace(file)
        self._spec, self._made_with = spec, made_with
        log.info("wrote the CDI spec %s/%s", folder, _FILE_NAME)

    def _fault(self, spec: _Spec, nodes: Mapping[str, Sequence[str]]) -> str | None:
        common, own = spec.container_edits, {d.name: d.container_edits for d in spec.devices}
        for uuid, wanted in nodes.items():
            given = (*common.device_nodes, *own.get(uuid, _Edits()).device_nodes)
            if lacking := set(wanted) - {node.path for node in given}:
                return f"the toolkit's CDI spec does not give {uuid} its {min(lacking)}"
        files = [mount.host_path for mount in common.mounts]
        if not any("libcuda.so" in file for file in files):
            return "the toolkit's CDI spec lacks the driver's libcuda"
        gone = (file for file in files if not (self._host / file).exists())
        return next((f"the toolkit's CDI spec names {file}, which is gone" for file in gone), None)

    def _generate(self, toolkit: Toolkit, only: Collection[str]) -> bytes:
        """It runs in the node's root, so that every path in the spec is the node's."""
        hook = f"{toolkit.folder}/nvidia-cdi-hook"
        vendor, kind = KIND.split("/")
        command = [
            *("chroot", str(self._host.root), f"{toolkit.folder}/nvidia-ctk", "cdi", "generate"),
            *(f"--vendor={vendor}", f"--class={kind}", "--device-name-strategy=uuid"),
            *(f"--driver-root={toolkit.driver_root}", f"--dev-root={toolkit.dev_root}"),
            *(f"--nvidia-cdi-hook-path={hook}", "--format=json"),
            *(f"--device-id={uuid}" for uuid in only),
        ]
        env = {"PATH": _PATH, "TMPDIR": "/run"}  # To us the node's /tmp can be read-only.
        try:
            done = subprocess.run(command, capture_output=True, env=env, timeout=_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise ReadError(
                f"nvidia-ctk has not answered in {_TIMEOUT_S} s; look for driver errors in dmesg"
            ) from None
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ReadError(
                f"nvidia-ctk failed ({last.rpartition('msg=')[2][:300]}); it must be 1.16 or "
                "later, and `nvidia-ctk cdi generate` must work on the node"
            )
        return done.stdout
