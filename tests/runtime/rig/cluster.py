"""The chart's own pods on real containers, and pods that tell what they were given."""

import json
from pathlib import Path

import yaml

from gpubus.local import install
from gpubus.local.process import HOST
from tests.chart.helm import render
from tests.kubelet.chart.release import APPS, CORE, NAMESPACE, Release
from tests.kubelet.rig.network import HOSTS
from tests.runtime.rig import images, programs
from tests.runtime.rig.containerd import NODE_ADDRESS
from tests.support.cluster import PODS
from tests.support.manifests import container, pod
from tests.support.servers import until

_LOGS = Path("/var/log/pods")
_AGENTS = "DaemonSet", "gpubus-agent-share"
_TELL = """
import ctypes, json, os, signal
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
try:
    driver = bool(ctypes.CDLL("libcuda.so.1"))
except OSError:
    driver = False
shm, pipes = os.statvfs("/dev/shm"), os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
print(json.dumps({
    "nodes": sorted(name for name in os.listdir("/dev") if "nvidia" in name),
    "driver": driver,
    "env": dict(os.environ),
    "shm_mib": shm.f_blocks * shm.f_frsize >> 20,
    "pipes": pipes and os.listdir(pipes),
}), flush=True)
signal.pause()
"""


def _image(name):
    repository, _, tag = name.partition(":")
    return {"repository": repository, "tag": tag, "pullPolicy": "Never"}


class Installed(Release):
    _agent = None

    async def apply(self, source=None, **agent):
        """Installs or upgrades the chart with these values of the agent's, and waits for it.

        With `source`, the agents have that release's template and code.
        """
        self._agent = agent
        values = {
            "image": _image(images.GPUBUS),
            "agent": agent,
            "mps": {"enabled": True},
            # With this lease, pods are still sent to a node whose agent is down.
            "server": {"replicas": 1, "extraArgs": ["--lease-seconds=180"]},
            "scheduler": {"replicas": 1, "image": _image(images.SCHEDULER)},
            "kafka": {"enabled": False, "external": {"brokers": [self.rig.broker_address]}},
        }
        objects = await render(values)
        if source:
            objects[_AGENTS] = (await render(values, chart=source / "deploy/chart"))[_AGENTS]
            spec = objects[_AGENTS]["spec"]["template"]["spec"]
            spec["volumes"].append({"name": "source", "hostPath": {"path": str(source)}})
            spec["containers"][0]["volumeMounts"].append({"name": "source", "mountPath": "/source"})
            spec["containers"][0]["env"].append({"name": "PYTHONPATH", "value": "/source"})
        for (kind, _), each in objects.items():
            if kind in ("Deployment", "DaemonSet"):
                self._on_the_nodes_network(each["spec"]["template"]["spec"])
        where = f"--kubeconfig={self.rig.plane.kubeconfig}"
        kubectl = await install.kubernetes_bin() / "kubectl"
        apply = (kubectl, "apply", "--server-side", "--force-conflicts", where, "--filename=-")
        # A pod takes its copy of /etc/hosts as it starts, so the Service must be there first.
        await programs.run(*apply, input=json.dumps(objects["Service", "gpubus"]))
        await until(lambda: f"gpubus.{NAMESPACE}.svc" in HOSTS.read_text())
        await programs.run(*apply, input=yaml.safe_dump_all(objects.values()))

        async def replaced():
            agents = await self.call("GET", f"{APPS}/daemonsets/gpubus-agent-share")
            status, generation = agents["status"], agents["metadata"]["generation"]
            return status.get("observedGeneration") == generation and status.get("updatedNumberScheduled")  # fmt: skip

        await until(replaced)

    async def configure(self, setup):
        """Sets the runtime up, and waits until the holder's tickets suit it, if there are to be any."""
        await self.rig.runtime.configure(setup)
        by_variable = setup.default == "nvidia" and (setup.reads_variable or setup.reads_mounts)
        route = "cdi" if setup.cdi else by_variable and "variable"
        if "driverRoot" in self._agent:
            route = setup.cdi and "mounts"

        async def suits():
            (agent,) = await self.own_pods("agent")
            logs = sorted(_LOGS.glob(f"*_{agent['metadata']['uid']}/holder/*.log"))
            return logs and f"HANDOVER={route}" in logs[-1].read_text().rpartition("is answered")[2]

        if route and "handover" not in self._agent:
            await until(suits, every=0.2)

    def _on_the_nodes_network(self, spec):
        """The sandbox has no other. The rest of the chart runs as it is."""
        spec["hostNetwork"] = True
        for each in spec["containers"]:
            api = {"HOST": HOST, "PORT": str(self.rig.plane.port)}
            each["env"] = each.get("env") or []
            each["env"] += [{"name": f"KUBERNETES_SERVICE_{k}", "value": v} for k, v in api.items()]
            if each["name"] == "server":  # Its Service has the same ports, at another address.
                each["args"].append(f"--host={NODE_ADDRESS}")

    async def until_refusal(self, phrase):
        """Until the server gives this reason for the node."""

        async def given():
            _, text = await self.gpubus(self.rig.plane.kubeconfig, "top", "node", "-o", "json")
            return phrase in text

        await until(given)

    async def create(self, name, card=None, spec=None, mounts=(), env=None, **limits):
        own = container(**limits) | {
            "image": images.WORKLOAD,
            "imagePullPolicy": "Never",
            "command": ["python", "-ISc", _TELL],
            "volumeMounts": list(mounts),
            "env": [{"name": key, "value": value} for key, value in (env or {}).items()],
            "securityContext": {"runAsUser": 1234, "capabilities": {"drop": ["ALL"]}},
        }
        spec = {"hostNetwork": True, "terminationGracePeriodSeconds": 2} | (spec or {})
        wish = {"nvidia.com/use-gpuuuid": card} if card else {}
        await self.call("POST", PODS, pod(name, own, annotations=wish, spec=spec))

    async def delete(self, *names):
        for name in names:
            await self.call("DELETE", f"{PODS}/{name}")

        async def gone():
            return not {each["metadata"]["name"] for each in (await self.call("GET", PODS))["items"]} & set(names)  # fmt: skip

        await until(gone, every=0.3)

    async def pod(self, name):
        return await self.call("GET", f"{PODS}/{name}")

    async def told(self, name, start=0):
        """What the pod's container printed at that start."""

        async def printed():
            found = await self.pod(name)
            assert found["status"]["phase"] != "Failed", found["status"]
            log = _LOGS / f"default_{name}_{found['metadata']['uid']}/main/{start}.log"
            line, whole, _ = (log.read_text() if log.exists() else "").partition("\n")
            return whole and json.loads(line.split(" ", 3)[3])

        return await until(printed, every=0.2)

    async def events(self, path=CORE):
        events = (await self.call("GET", f"{path}/events"))["items"]
        return [each["message"] for each in events if each["reason"] != "MissingClusterDNS"]

    async def describe(self):
        lines = [
            *(await self.events())[-15:],
            *(await self.events(PODS.removesuffix("/pods")))[-15:],
        ]
        for log in sorted(_LOGS.glob(f"{NAMESPACE}_*/*/*.log")):
            lines += [f"== {log}", log.read_text()[-1200:]]
        return "\n".join([*lines, "== kubelet", self.rig.kubelet.log.read_text()[-1500:]])
