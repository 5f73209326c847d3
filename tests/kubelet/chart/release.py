"""A test's handle on the installed chart."""

import asyncio
import base64
import contextlib
import json
import sys
import uuid
from http import HTTPStatus

import yaml

from deploy.chart_files import CHART
from gpubus.local import install
from pipeline.kube.client import ApiError
from pipeline.kube.failures import ignoring
from pipeline.kube.webhooks import REGISTRATION
from pipeline.request import SCHEDULER_NAME
from tests.chart.helm import helm
from tests.kubelet.rig import cdi
from tests.kubelet.rig.network import HOSTS
from tests.support.cluster import PODS
from tests.support.manifests import pod
from tests.support.servers import until

NAMESPACE = "gpubus"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
APPS = f"/apis/apps/v1/namespaces/{NAMESPACE}"
CLASSES, VOLUMES = "/apis/storage.k8s.io/v1/storageclasses", "/api/v1/persistentvolumes"
SANDBOX = {
    # The sandbox has one user, and the kubelet gives each token's file to the pod's.
    "podSecurityContext": {"runAsNonRoot": False, "runAsUser": 0, "fsGroup": 0},
    "agent": {"handover": "unchecked"},  # The sandbox has no cards' device nodes.
}
BY_TICKET = {"handover": "auto", "runtimeSocket": "/run/cri.sock", "cdiKind": cdi.KIND}
VALUES = SANDBOX | {
    "agent": BY_TICKET,
    "mps": {"enabled": True},
    "gpushare": {"compat": True},
    "rbac": {
        "viewers": [{"kind": "User", "name": "system:serviceaccount:default:viewer"}],
        "metricsReaders": [{"kind": "ServiceAccount", "name": "scraper", "namespace": "default"}],
    },
}


class Release:
    def __init__(self, rig):
        self.rig = rig
        self.logs = rig.folder / "containers"
        self.logs.mkdir(exist_ok=True)
        self.excused = set()

    async def helm(self, verb, *flags, values=None, chart=CHART):
        charts = [] if verb == "uninstall" else [chart]
        arguments = (verb, "gpubus", *charts, "-n", NAMESPACE, *flags)
        return await helm(*arguments, values=values, kubeconfig=self.rig.plane.kubeconfig)

    async def call(self, method, path, body=None, **options):
        async with self.rig.api() as api:
            return json.loads(await api.call(method, path, body, **options))

    async def add_storage(self):
        """A default class with volumes on the node, which are gone once their claims are."""
        metadata = {"name": "disk", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}  # fmt: skip
        await self.call("POST", CLASSES, {"metadata": metadata, "provisioner": "example.com/none"})
        for name in (uuid.uuid4().hex for _ in range(2)):
            folder = {"path": str(self.rig.folder / name), "type": "DirectoryOrCreate"}
            spec = {"storageClassName": "disk", "capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": folder}  # fmt: skip
            await self.call("POST", VOLUMES, {"metadata": {"name": name}, "spec": spec})

    async def own_pods(self, component):
        selector = {"labelSelector": f"app.kubernetes.io/component={component}"}
        return (await self.call("GET", f"{CORE}/pods", params=selector))["items"]

    async def uninstall(self):
        await self.helm("uninstall")

        async def nothing_left():
            owners = await self.call("GET", f"{APPS}/replicasets")
            return not owners["items"] and not (await self.call("GET", f"{CORE}/pods"))["items"]

        await until(nothing_left)

    async def secret(self, name):
        data = (await self.call("GET", f"{CORE}/secrets/{name}"))["data"]
        return {key: base64.b64decode(value) for key, value in data.items()}

    async def refresh_secrets(self):
        """An edit of a pod makes the kubelet renew its Secrets, which can otherwise take 90 s."""
        edit = {"metadata": {"annotations": {"at": uuid.uuid4().hex}}}
        for each in (await self.call("GET", f"{CORE}/pods"))["items"]:
            with ignoring(HTTPStatus.NOT_FOUND):
                await self.call("PATCH", f"{CORE}/pods/{each['metadata']['name']}", edit)

    async def registration(self):
        return (await self.call("GET", REGISTRATION))["webhooks"][0]

    async def until_rolled_out(self):
        """Every pod is of the present template and passes its probes, and the webhook answers."""
        async with self.rig.api() as api:

            async def items(path):
                return json.loads(await api.call("GET", path))["items"]

            async def rolled_out():
                workloads = await items(f"{APPS}/deployments") + await items(f"{APPS}/daemonsets")
                if not all(map(_settled, workloads)):
                    return False
                pods = await items(f"{CORE}/pods")
                return not any("deletionTimestamp" in each["metadata"] for each in pods)

            async def routes():
                with contextlib.suppress(ApiError):
                    made = await api.call("POST", PODS, pod(gpu=1), params={"dryRun": "All"})
                    return json.loads(made)["spec"]["schedulerName"] == SCHEDULER_NAME
                return False

            await until(rolled_out, timeout=300, every=0.5)
            await until(routes)

    async def kubeconfig_of(self, account, namespace="default"):
        """For a service account, which is made if it is missing."""
        accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        with contextlib.suppress(ApiError):
            await self.call("POST", accounts, {"metadata": {"name": account}})
        reply = await self.call("POST", f"{accounts}/{account}/token", {"spec": {}})
        config = yaml.safe_load(self.rig.plane.kubeconfig.read_text())
        config["users"][0]["user"] = {"token": reply["status"]["token"]}
        path = self.rig.folder / f"{namespace}-{account}.kubeconfig"
        path.write_text(yaml.safe_dump(config))
        return path

    async def gpubus(self, kubeconfig, *arguments):
        return await _run(sys.executable, "-m", "gpubus", *arguments, f"--kubeconfig={kubeconfig}")

    async def in_a_pod(self, script, *arguments):
        """What a Python script prints that has a pod's view of the network, and no credentials."""
        enter = f'mount --bind {HOSTS} /etc/hosts && exec "$@"'
        python = (sys.executable, "-c", script, *arguments)
        _, text = await _run("unshare", "--mount", "sh", "-c", enter, "sh", *python)
        return text.strip().rpartition("\n")[2]

    async def apply_dry(self, objects):
        """What kubectl says, having had the API server check every field."""
        path = self.rig.folder / "objects.yaml"
        path.write_text(yaml.safe_dump_all(objects))
        flags = ("--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict")
        return await self.kubectl("apply", *flags, "-f", path)

    async def kubectl(self, *arguments):
        kubectl = await install.kubernetes_bin() / "kubectl"
        status, text = await _run(kubectl, *arguments, f"--kubeconfig={self.rig.plane.kubeconfig}")
        assert status == 0, text
        return text

    async def describe(self):
        events = (await self.call("GET", f"{CORE}/events"))["items"]
        warnings = (e for e in events if e["type"] == "Warning" and "DNS" not in e["reason"])
        lines = [f"{e['involvedObject']['name']}: {e['message'][:300]}" for e in warnings][-20:]
        lines += [f"== {log.name}\n{log.read_text()[-1500:]}" for log in self.logs.glob("*.log")]
        return "\n".join(lines)


async def _run(*command):
    """Its status and output."""
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )
    output, _ = await asyncio.wait_for(process.communicate(), 120)
    return process.returncode, output.decode()


def _settled(workload):
    status = workload["status"]
    if status.get("observedGeneration") != workload["metadata"]["generation"]:
        return False
    if wanted := workload["spec"].get("replicas"):
        counts = ("replicas", "updatedReplicas", "readyReplicas")
    else:
        wanted, counts = status["desiredNumberScheduled"], ("currentNumberScheduled", "numberReady")
        if "mps" not in workload["metadata"]["name"]:  # An upgrade leaves those pods alone.
            counts += ("updatedNumberScheduled",)
    return all(status.get(count, 0) == wanted for count in counts)
