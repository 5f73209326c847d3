"""etcd, kube-apiserver, kube-scheduler and the workload controllers, on loopback."""

import base64
import os
import secrets
import shlex
from pathlib import Path
from typing import Any

import yaml

from gpubus.local.certificate import write_certificate
from gpubus.local.commands import CERT_FILE, KEY_FILE, KUBECONFIG
from gpubus.local.process import HOST, Child, free_port
from gpubus.scheduler_config import scheduler_config, stock_config
from pipeline.kube.client import ApiError, KubeClient
from pipeline.routing.creators import CONTROLLER_MANAGER

# No node lifecycle controller: simulated nodes send no Node heartbeats.
_CONTROLLERS = (
    "deployment,replicaset,statefulset,daemonset,job,cronjob,ttl-after-finished,"
    "garbagecollector,podgc,namespace,serviceaccount,resourcequota,disruption,"
    "resource-claim-controller"
)
VOLUME_CONTROLLERS = (
    "persistentvolume-binder",
    "ephemeral-volume",
    "pvc-protection",
    "pv-protection",
)


class ControlPlane:
    """Writes the files that the programs need into `folder`, and describes how to run each."""

    def __init__(self, binaries: Path, folder: Path) -> None:
        self._binaries = binaries
        self._folder = folder
        self._etcd = f"http://{HOST}:{free_port()}"
        self._tokens = {name: secrets.token_urlsafe(24) for name in ("admin", CONTROLLER_MANAGER)}
        gates = os.environ.get("GPUBUS_KUBERNETES_FEATURE_GATES")
        self._gates = [f"--feature-gates={gates}"] if gates else []
        self.port = free_port()
        self.cert_file, self.key_file = folder / CERT_FILE, folder / KEY_FILE
        self.kubeconfig = folder / KUBECONFIG
        write_certificate(self.cert_file, self.key_file)
        users = (f"{token},{name},{name},system:masters\n" for name, token in self._tokens.items())
        _write_secret(folder / "tokens.csv", "".join(users))
        self.write_kubeconfig(self.kubeconfig, self.port)

    def write_kubeconfig(self, path: Path, port: int, user: str = "admin") -> None:
        authority = base64.b64encode(self.cert_file.read_bytes()).decode()
        cluster = {"server": f"https://{HOST}:{port}", "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "gpubus", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self._tokens[user]}}],
            "contexts": [{"name": "gpubus", "context": {"cluster": "gpubus", "user": user}}],
            "current-context": "gpubus",
        }
        _write_secret(path, yaml.safe_dump(config))

    def write_kubectl(self) -> Path:
        """A kubectl that needs no flags to reach this cluster."""
        path = self._folder / "bin" / "kubectl"
        # Not flags, which kubectl refuses in front of a plugin such as `kubectl gpubus`.
        variables = (f"KUBECONFIG={self.kubeconfig}", f"KUBECACHEDIR={self._folder / 'kubectl'}")
        path.parent.mkdir(exist_ok=True)
        path.touch(mode=0o700)
        command = shlex.join(["env", *variables, str(self._binaries / "kubectl")])
        path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        return path

    def etcd(self) -> Child:
        peer = f"http://{HOST}:{free_port()}"
        return self._child(
            "etcd",
            f"--data-dir={self._folder / 'etcd'}",
            "--unsafe-no-fsync",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )

    def api_server(self) -> Child:
        return self._child(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--secure-port={self.port}",
            f"--tls-cert-file={self.cert_file}",
            f"--tls-private-key-file={self.key_file}",
            f"--token-auth-file={self._folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--allow-privileged=true",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.cert_file}",
            f"--service-account-signing-key-file={self.key_file}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            *self._gates,
        )

    def scheduler(self, extender_url: str) -> Child:
        return self.scheduler_from(
            "gpu-scheduler", scheduler_config(extender_url, str(self.kubeconfig))
        )

    def default_scheduler(self) -> Child:
        return self.scheduler_from("default-scheduler", stock_config(str(self.kubeconfig)))

    def scheduler_from(self, name: str, config: dict[str, Any]) -> Child:
        path = self._folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(config))
        command = [str(self._binaries / "kube-scheduler"), f"--config={path}", "--secure-port=0"]
        return Child(name, command + self._gates, self._folder, env={})

    def controllers(self, *more: str) -> Child:
        # Under its usual name, by which the webhook tells its pods from a person's.
        kubeconfig = self._folder / "controllers.kubeconfig"
        self.write_kubeconfig(kubeconfig, self.port, CONTROLLER_MANAGER)
        return self._child(
            "kube-controller-manager",
            f"--kubeconfig={kubeconfig}",
            f"--controllers={','.join((_CONTROLLERS, *more))}",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            "--kube-api-burst=500",
            *self._gates,
        )

    async def ready(self) -> bool:
        async with KubeClient.connect(self.kubeconfig) as client:
            try:
                await client.call("GET", "/readyz", timeout_s=5)
                await client.call("GET", "/api/v1/namespaces/default", timeout_s=5)
            except ApiError:
                return False
        return True

    def _child(self, name: str, *flags: str) -> Child:
        # etcd refuses to start if a variable repeats a flag, so it gets none of the user's.
        return Child(name, [self._binaries / name, *flags], self._folder, env={})


def _write_secret(path: Path, text: str) -> None:
    path.touch(mode=0o600)
    path.write_text(text)
