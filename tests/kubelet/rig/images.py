"""Stands in for the chart's images: a container becomes a process of the same program.

It gets the command, variables and mounts that the kubelet asked for. Its user, capabilities and
resource limits are not applied, and the pods share the sandbox's network.
"""

import json
import sys
from pathlib import Path
from typing import Any

from gpubus.local import install
from gpubus.local.process import HOST
from tests.kubelet.rig import enter, sandbox
from tests.kubelet.rig.cri import Launch
from tests.kubelet.rig.network import HOSTS, add_address

CARDS = 2
RELEASED = Path(sys.prefix) / "released"
"""The last release's source, which `make test-upgrade` puts here. It is the image gpubus:released."""
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/dev", "/proc", "/sys", "/etc/nsswitch.conf")


class Images:
    def __init__(self, folder: Path, api_port: int, programs: list[Path], jars: Path) -> None:
        """`programs` are those that the images have on their PATH."""
        self._folder = folder
        programs = [program.resolve() for program in programs]
        shown = {*map(Path, _SYSTEM), sandbox.REPOSITORY, Path(sys.prefix), Path(sys.base_prefix)}
        shown |= {each.parents[1] if each.parent.name == "bin" else each for each in programs}
        self._mounts = [(str(path), str(path), False) for path in shown if path.exists()]
        self._mounts += [("/opt/kafka/libs", str(jars), False), ("/etc/hosts", str(HOSTS), True)]
        self._env = {
            "PATH": ":".join([*(str(each.parent) for each in programs), "/usr/bin", "/bin"]),
            "PYTHONPATH": str(sandbox.REPOSITORY),
            "PYTHONDONTWRITEBYTECODE": "1",
            "JAVA_TOOL_OPTIONS": "-XX:+UseSerialGC -XX:TieredStopAtLevel=1",  # It starts sooner.
            # The API server's certificate is for loopback only.
            "KUBERNETES_SERVICE_HOST": HOST,
            "KUBERNETES_SERVICE_PORT": str(api_port),
        }

    def launch(self, config: Any, address: str) -> Launch | None:
        """How to run the container, if its image is one of the chart's."""
        image = config.image.named.partition(":")[0]
        if image not in ("gpubus", "apache/kafka", "registry.k8s.io/kube-scheduler"):
            return None
        command = list(config.command)
        if image == "gpubus":
            simulated = ["tests.kubelet.rig.agent", str(CARDS), "plain"]
            module = simulated if config.args[:1] == ["agent"] else ["gpubus"]
            command = command or [sys.executable, "-m", *module]
        command[:1] = [sys.executable] if command[:1] == ["python"] else command[:1]
        add_address(address)
        # With a network of its own, every address would be just the pod's.
        own = {"--host=": f"--host={address}"}
        command += [own.get(each, each.replace("=0.0.0.0", f"={address}")) for each in config.args]
        mounts = [
            (mount.key, mount.value, mount.read_only)
            for mount in config.mounts
            if mount.key not in ("/etc/hosts", "/dev/termination-log")
        ]
        spec = {"mounts": self._mounts + mounts, "read_only_root": config.linux.security.read_only}
        env = {pair.key: pair.value for pair in config.envs} | self._env
        if config.image.named == "gpubus:released":
            env["PYTHONPATH"] = str(RELEASED)
        entry = [sys.executable, "-IS", enter.__file__, json.dumps(spec)]
        return Launch(entry, command, env, self._folder)


async def chart_images(folder: Path, api_port: int, mps_control: Path) -> Images:
    scheduler = await install.kubernetes_bin() / "kube-scheduler"
    programs = [scheduler, await install.java(), mps_control]
    return Images(folder, api_port, programs, await install.kafka_jars())
