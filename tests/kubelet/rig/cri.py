"""A container runtime that remembers what it was asked to run. It runs only a `launcher`'s images."""

import contextlib
import ipaddress
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from agents.protos import define
from gpubus.local.process import Child
from tests.kubelet.rig import cdi

SOCKET = "unix:///run/cri.sock"
EXITS_AT_ONCE = "true"
"""The command of a container that ends as soon as it starts."""

_LABELS, _NOTES = "repeated Pair labels", "repeated Pair annotations"
_ID, _STATE, _CREATED = "string id", "int64 state", "int64 created_at"
_NOT_READY, _RUNNING, _EXITED = 1, 1, 2

cri = define(
    "runtime.v1",
    {
        "Pair": {1: "string key", 2: "string value"},
        "Id": {1: _ID},
        "Number": {1: "int64 value"},
        "Version": {1: "string version", 2: "string name", 3: "string release", 4: "string api"},
        "Condition": {1: "string type", 2: "bool status"},
        "Conditions": {1: "repeated Condition conditions"},
        "StatusReply": {1: "Conditions status"},
        "PodMeta": {1: "string name", 2: "string uid", 3: "string namespace", 4: "int64 attempt"},
        "SandboxConfig": {1: "PodMeta metadata", 6: _LABELS, 7: _NOTES},
        "RunSandbox": {1: "SandboxConfig config"},
        "Sandbox": {1: _ID, 2: "PodMeta metadata", 3: _STATE, 4: _CREATED, 5: _LABELS, 6: _NOTES},
        "SandboxStatus": {1: _ID, 2: "PodMeta metadata", 3: _STATE, 4: _CREATED, 5: "Id network", 7: _LABELS, 8: _NOTES},
        "SandboxStatusReply": {1: "SandboxStatus status"},
        "SandboxFilter": {1: _ID, 2: "Number state", 3: _LABELS},
        "ListSandboxes": {1: "SandboxFilter filter"},
        "Sandboxes": {1: "repeated Sandbox items"},
        "Meta": {1: "string name", 2: "int64 attempt"},
        "ImageSpec": {1: _ID, 18: "string named"},
        "Mount": {1: "string key", 2: "string value", 3: "bool read_only"},
        "Security": {7: "bool read_only"},
        "Linux": {2: "Security security"},
        "Stop": {1: _ID, 2: "int64 grace_s"},
        "Exec": {1: _ID, 2: "repeated string command"},
        "ExecReply": {3: "int64 exit_code"},
        "Config": {1: "Meta metadata", 2: "ImageSpec image", 3: "repeated string command", 4: "repeated string args", 6: "repeated Pair envs", 7: "repeated Mount mounts", 9: _LABELS, 10: _NOTES, 15: "Linux linux", 17: "repeated Id cdi_devices"},
        "Create": {1: "string sandbox", 2: "Config config", 3: "SandboxConfig pod"},
        "Container": {1: _ID, 2: "string sandbox", 3: "Meta metadata", 4: "Id image", 5: "string image_ref", 6: _STATE, 7: _CREATED, 8: _LABELS, 9: _NOTES},
        "ContainerStatus": {1: _ID, 2: "Meta metadata", 3: _STATE, 4: _CREATED, 5: "int64 started_at", 6: "int64 finished_at", 7: "int64 exit_code", 8: "Id image", 9: "string image_ref", 12: _LABELS, 13: _NOTES, 15: "string log_path"},
        "ContainerStatusReply": {1: "ContainerStatus status"},
        "ContainerFilter": {1: _ID, 2: "Number state", 3: "string sandbox", 4: _LABELS},
        "ListContainers": {1: "ContainerFilter filter"},
        "Containers": {1: "repeated Container items"},
        "Image": {1: _ID, 4: "int64 size"},
        "ImageReply": {1: "Image image"},
        "Filesystem": {1: "int64 timestamp", 2: "Id mountpoint", 3: "Number used", 4: "Number inodes"},
        "Filesystems": {1: "repeated Filesystem images", 2: "repeated Filesystem containers"},
    },
)  # fmt: skip


class Created(NamedTuple):
    """What reached the runtime for one start of one container."""

    pod_uid: str
    container: str
    env: dict[str, str]
    mounts: dict[str, str]
    cdi_devices: list[str]
    id: str
    namespace: str
    devices: str
    """The UUIDs that it was given, by whichever way, joined by commas."""


class Launch(NamedTuple):
    entry: list[str]
    """Put before a command, it runs that inside the container."""
    command: list[str]
    env: dict[str, str]
    log_folder: Path


class FakeRuntime:
    def __init__(self) -> None:
        self.kubelet_settings = {"containerRuntimeEndpoint": SOCKET}
        self.kubelet_flags: list[str] = []
        self.listing = threading.Event()
        """While it is clear, a kubelet that starts does not see its pods, and so admits none."""
        self.listing.set()
        self.launcher: Callable[[Any, str], Launch | None] | None = None
        self._processes: dict[str, Child] = {}
        self._addresses = ipaddress.ip_network("10.244.0.0/16").hosts()
        self.created: list[Created] = []
        self._sandboxes: dict[str, dict[str, Any]] = {}
        self._containers: dict[str, dict[str, Any]] = {}
        self._lock = threading.RLock()
        ready = [{"type": kind, "status": True} for kind in ("RuntimeReady", "NetworkReady")]
        disk = {"timestamp": time.time_ns(), "mountpoint": {"id": "/run"}, "used": {}, "inodes": {}}
        runtime = self._service(
            "RuntimeService",
            Version=(None, lambda _: cri.Version(version="0.1.0", name="cri-o", release="1.0.0", api="v1")),
            Status=(None, lambda _: cri.StatusReply(status={"conditions": ready})),
            RunPodSandbox=(cri.RunSandbox, self._run_sandbox),
            PodSandboxStatus=(cri.Id, lambda r: cri.SandboxStatusReply(status=_as(cri.SandboxStatus, self._sandboxes[r.id]))),
            ListPodSandbox=(cri.ListSandboxes, lambda r: cri.Sandboxes(items=_list(cri.Sandbox, self._sandboxes, r.filter))),
            StopPodSandbox=(cri.Id, self._stop_sandbox),
            RemovePodSandbox=(cri.Id, lambda r: _remove(self._sandboxes, r.id)),
            CreateContainer=(cri.Create, self._create),
            StartContainer=(cri.Id, self._start),
            StopContainer=(cri.Stop, self._stop),
            ExecSync=(cri.Exec, self._exec),
            RemoveContainer=(cri.Id, lambda r: _remove(self._containers, r.id)),
            ContainerStatus=(cri.Id, lambda r: cri.ContainerStatusReply(status=_as(cri.ContainerStatus, self._containers[r.id]))),
            ListContainers=(cri.ListContainers, lambda r: cri.Containers(items=_list(cri.Container, self._containers, r.filter))),
        )  # fmt: skip
        images = self._service(
            "ImageService",
            ImageStatus=(None, lambda _: cri.ImageReply(image={"id": "image", "size": 1})),
            PullImage=(None, lambda _: cri.Id(id="image")),
            ImageFsInfo=(None, lambda _: cri.Filesystems(images=[disk], containers=[disk])),
        )
        self._server = grpc.server(ThreadPoolExecutor(16), handlers=[runtime, images])
        self._server.add_insecure_port(SOCKET)

    def start(self) -> None:
        self._server.start()

    def stop(self) -> None:
        self._server.stop(None).wait(30)
        self.run_nothing()

    def run_nothing(self) -> None:
        with self._lock:
            self.launcher = None
            for container_id in list(self._processes):
                self.exit(container_id)

    def exit(self, container_id: str) -> None:
        with self._lock:
            if child := self._processes.pop(container_id, None):
                code = child.exit_code
                self._containers[container_id]["exit_code"] = 137 if code is None else abs(code)
                child.stop()
            if (found := self._containers.get(container_id)) and found["state"] != _EXITED:
                found.update(state=_EXITED, finished_at=time.time_ns())

    def _service(self, name: str, **methods: tuple[Any, Callable[[Any], Any]]) -> Any:
        def handler(kind: Any, method: Callable[[Any], Any]) -> Any:
            def call(request: Any, context: grpc.ServicerContext) -> Any:
                if kind is cri.ListSandboxes and request.HasField("filter"):
                    self.listing.wait(60)
                with self._lock:
                    self._reap()
                    try:
                        reply = method(request)
                    except KeyError:
                        context.abort(grpc.StatusCode.NOT_FOUND, "not found")
                return b"" if reply is None else reply.SerializeToString()

            return grpc.unary_unary_rpc_method_handler(call, kind and kind.FromString)

        handlers = {method: handler(*parts) for method, parts in methods.items()}
        return grpc.method_handlers_generic_handler(f"runtime.v1.{name}", handlers)

    def _reap(self) -> None:
        for container_id, child in list(self._processes.items()):
            if child.exit_code is not None:
                self.exit(container_id)

    @contextlib.contextmanager
    def _unlocked(self) -> Iterator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def _run_sandbox(self, request: Any) -> Any:
        sandbox = _record(request.config) | {"network": {"id": str(next(self._addresses))}}
        self._sandboxes[sandbox["id"]] = sandbox
        return cri.Id(id=sandbox["id"])

    def _stop_sandbox(self, request: Any) -> None:
        self._sandboxes.get(request.id, {})["state"] = _NOT_READY
        for container in self._containers.values():
            if container["sandbox"] == request.id:
                self.exit(container["id"])

    def _create(self, request: Any) -> Any:
        config = request.config
        names = [device.id for device in config.cdi_devices]
        edits = cdi.ticket_edits(names)
        env = _pairs(config.envs) | dict(text.split("=", 1) for text in edits.get("env", ()))
        mounts = {mount["containerPath"]: mount["hostPath"] for mount in edits.get("mounts", ())}
        nodes = ",".join(Path(node["path"]).name for node in edits.get("deviceNodes", ()))
        container = _record(config) | {"sandbox": request.sandbox, "image": {"id": "image"}}
        address = self._sandboxes[request.sandbox]["network"]["id"]
        container["launch"] = self.launcher and self.launcher(config, address)
        container["log_name"] = f"{request.pod.metadata.name}-{config.metadata.name}"
        container |= {"image_ref": "image", "command": list(config.command)}
        # The kubelet deletes all that starts with this path: if empty, its whole working folder.
        container["log_path"] = f"/var/log/{container['id']}.log"
        Path(container["log_path"]).touch()
        self._containers[container["id"]] = container
        self.created.append(
            Created(
                request.pod.metadata.uid,
                config.metadata.name,
                env,
                _pairs(config.mounts) | mounts,
                names,
                container["id"],
                request.pod.metadata.namespace,
                nodes or env.get("NVIDIA_VISIBLE_DEVICES", ""),
            )
        )
        return cri.Id(id=container["id"])

    def _start(self, request: Any) -> None:
        container = self._containers[request.id]
        container.update(state=_RUNNING, started_at=time.time_ns())
        if container["command"] == [EXITS_AT_ONCE]:
            self.exit(request.id)
        elif self.launcher and (launch := container["launch"]):
            command = [*launch.entry, *launch.command]
            child = Child(container["log_name"], command, launch.log_folder, launch.env)
            child.start()
            self._processes[request.id] = child

    def _stop(self, request: Any) -> None:
        if child := self._processes.get(request.id):
            child.send(signal.SIGTERM)
            deadline = time.monotonic() + request.grace_s
            with self._unlocked():
                while request.id in self._processes and time.monotonic() < deadline:
                    time.sleep(0.05)  # The kubelet's next call reaps it.
        self.exit(request.id)

    def _exec(self, request: Any) -> Any:
        if not (launch := self._containers[request.id]["launch"]):
            return cri.ExecReply(exit_code=1)
        with self._unlocked():
            done = subprocess.run([*launch.entry, *request.command], env=launch.env, timeout=30)
        return cri.ExecReply(exit_code=done.returncode)


def _record(config: Any) -> dict[str, Any]:
    echoed = {name: getattr(config, name) for name in ("metadata", "labels", "annotations")}
    return echoed | {"id": uuid.uuid4().hex, "state": 0, "created_at": time.time_ns()}


def _remove(records: dict[str, dict[str, Any]], key: str) -> None:
    records.pop(key, None)


def _pairs(pairs: Any) -> dict[str, str]:
    return {pair.key: pair.value for pair in pairs}


def _as(kind: Any, record: dict[str, Any]) -> Any:
    return kind(**{k: v for k, v in record.items() if k in kind.DESCRIPTOR.fields_by_name})


def _list(kind: Any, records: dict[str, dict[str, Any]], wanted: Any) -> list[Any]:
    labels = _pairs(wanted.labels).items()
    return [
        _as(kind, record)
        for record in records.values()
        if wanted.id in ("", record["id"])
        and getattr(wanted, "sandbox", "") in ("", record.get("sandbox"))
        and (not wanted.HasField("state") or wanted.state.value == record["state"])
        and (not labels or labels <= _pairs(record["labels"]).items())
    ]
