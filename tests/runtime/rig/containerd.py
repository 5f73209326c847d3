"""Real containerd and runc, with NVIDIA's runtime beside them, in any of a node's settings."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from agents.delivery.host import Host
from agents.delivery.runtime import read_runtime
from agents.errors import ReadError
from gpubus.local.process import Child
from tests.kubelet.rig.network import add_address
from tests.runtime.rig import images, programs
from tests.runtime.rig.machine import DRIVER, TOOLKIT, TOOLKIT_SETTINGS
from tests.runtime.rig.sandbox import disk

SOCKET = "/run/containerd/containerd.sock"
NODE_ADDRESS = "10.244.0.1"
# With no cgroups runc lists no processes, and a containerd that restarts then drops the container.
_RUNC = """#!/bin/sh
for id; do :; done
case " $* " in *" ps "*) exec echo "[$(cat {state}/io.containerd.runtime.v2.task/k8s.io/$id/init.pid)]";; esac
exec {runc} "$@"
"""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The defaults are the GPU Operator's since 25.10."""

    cdi: bool = True
    default: str = "runc"
    mode: str = "cdi"
    reads_variable: bool = True
    reads_mounts: bool = False


class Containerd:
    def __init__(self):
        self.kubelet_settings = {"containerRuntimeEndpoint": f"unix://{SOCKET}"}
        self.kubelet_flags = [f"--node-ip={NODE_ADDRESS}"]
        self._folder = Path("/run/containerd")
        self._child = self._setup = None

    async def prepare(self):
        add_address(NODE_ADDRESS)
        self._programs, self._runc = await programs.containerd(), self._folder / "bin/runc"
        for name in ("bin", "cni"):
            (self._folder / name).mkdir(parents=True)
        self._runc.write_text(_RUNC.format(runc=await programs.runc(), state=self._folder))
        self._runc.chmod(0o755)
        # It makes the node Ready. No pod uses it, since all have the node's network.
        network = {"cniVersion": "1.0.0", "name": "none", "plugins": [{"type": "loopback"}]}
        (self._folder / "cni/none.conflist").write_text(json.dumps(network))
        await self.configure(Setup())
        for archive in images.archives():
            await self._ctr("images", "import", archive)

    def start(self):
        """`prepare` has."""

    def stop(self):
        """Its containers go on, as through any restart. They end with the sandbox."""
        if self._child:
            self._child.stop()

    async def configure(self, setup):
        if setup == self._setup:
            return
        self._setup, config = setup, self._folder / "config.toml"
        self.stop()
        config.write_text(self._own_settings(setup))
        TOOLKIT_SETTINGS.with_suffix(".new").write_text(self._nvidias_settings(setup))
        TOOLKIT_SETTINGS.with_suffix(".new").replace(TOOLKIT_SETTINGS)
        env = os.environ | {"PATH": f"{self._programs}:{os.environ['PATH']}"}
        command = [self._programs / "containerd", f"--config={config}"]
        self._child = Child("containerd", command, self._folder, env)
        self._child.start()

        async def answers():
            with contextlib.suppress(ReadError):
                return await read_runtime(Host(Path("/")), [SOCKET])

        await self._child.wait_until(answers)

    async def _ctr(self, *arguments):
        where = (f"--address={SOCKET}", "--namespace=k8s.io")
        return await programs.run(self._programs / "ctr", *where, *arguments)

    def _own_settings(self, setup):
        cri = 'plugins."io.containerd.grpc.v1.cri"'
        runtimes = {"runc": self._runc, "nvidia": TOOLKIT / "nvidia-container-runtime"}
        return f"""
            version = 2
            root = "{disk()}/containerd"
            state = "{self._folder}"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [grpc]
            address = "{SOCKET}"
            [{cri}]
            enable_cdi = {json.dumps(setup.cdi)}
            cdi_spec_dirs = ["/var/run/cdi"]
            disable_cgroup = true
            disable_apparmor = true
            restrict_oom_score_adj = true
            sandbox_image = "{images.PAUSE}"
            cni = {{bin_dir = "{self._folder}/cni", conf_dir = "{self._folder}/cni"}}
            [{cri}.containerd]
            default_runtime_name = "{setup.default}"
        """ + "".join(
            f"""
            [{cri}.containerd.runtimes.{name}]
            runtime_type = "io.containerd.runc.v2"
            options = {{BinaryName = "{program}"}}
            """
            for name, program in runtimes.items()
        )

    def _nvidias_settings(self, setup):
        return f"""
            accept-nvidia-visible-devices-envvar-when-unprivileged = {json.dumps(setup.reads_variable)}
            accept-nvidia-visible-devices-as-volume-mounts = {json.dumps(setup.reads_mounts)}
            [nvidia-container-cli]
            root = "{DRIVER}"
            load-kmods = false
            [nvidia-container-runtime]
            mode = "{setup.mode}"
            runtimes = ["{self._runc}"]
            [nvidia-container-runtime.modes.cdi]
            default-kind = "management.nvidia.com/gpu"
            spec-dirs = ["/var/run/cdi"]
            [nvidia-ctk]
            path = "{TOOLKIT}/nvidia-cdi-hook"
        """
