"""A control plane, Kafka, and one real kubelet, by default on a fake runtime. Sandbox only."""

import asyncio
import contextlib
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from agents.mps import Mps
from gpubus.local import install
from gpubus.local.broker import Broker
from gpubus.local.process import HOST, Child, free_port
from pipeline.bus.settings import KafkaSettings
from pipeline.kube.client import ApiError, KubeClient
from pipeline.request import GPU_RESOURCE
from tests.kubelet.rig import cdi, cri, sandbox
from tests.kubelet.rig.agent import NODE, cards
from tests.kubelet.rig.plane import FullPlane
from tests.support import mps_control

PLUGINS = Path("/var/lib/kubelet/device-plugins")
KAFKA_LOGIN = {"username": "bus", "password": "$(HOME) stays text"}

TICKETS = ("--holder", "--host-root=/", "--runtime-socket=/run/cri.sock", f"--cdi-kind={cdi.KIND}")
"""With these flags an agent on the fake runtime hands over by ticket, and the rig runs a holder."""

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "0%"},
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "imageGCHighThresholdPercent": 100,
    "enableServer": False,
    "readOnlyPort": 0,
    "healthzPort": 0,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/volplugins",
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "nodeStatusUpdateFrequency": "1s",
    "maxPods": 250,
    "registryPullQPS": 0,
}
_AGENT_RULES = [
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]},
    {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]},
]


class Rig:
    def __init__(self, folder: Path, cleanup: contextlib.ExitStack, runtime: Any) -> None:
        if not sandbox.inside():
            raise RuntimeError("a kubelet would change this machine; start it in the sandbox")
        self.folder = folder
        self._cleanup = cleanup
        self.runtime = runtime
        self.mps = Mps(folder / "mps", str(mps_control.install(folder)))
        self._mps_flags = [f"--mps-dir={self.mps.folder}", f"--mps-control={self.mps.control}"]
        self.mps_supervisor = Child(
            "mps", [sys.executable, "-m", "gpubus", "mps", *self._mps_flags], folder
        )
        self._agent_kubeconfig = folder / "agent.kubeconfig"
        self.agent: Child | None = None
        self.holder: Child | None = None

    async def start(self) -> None:
        binaries = await install.kubernetes_bin()
        self.plane, self._broker = FullPlane(binaries, self.folder), Broker(self.folder)
        self.broker_address = self._broker.address
        self.secured_broker = _add_secured_listener(self._broker, self.plane, self.folder)
        self._launch(self.plane.etcd())
        api_server = self._launch(self.plane.api_server())
        broker = self._launch(await self._broker.prepare())
        self._launch(self.mps_supervisor)
        await api_server.wait_until(self.plane.ready)
        self.runtime.start()
        if isinstance(self.runtime, cri.FakeRuntime):
            cdi.write_spec(card.uuid for card in cards(64))
        self._cleanup.callback(self.runtime.stop)
        config = self.folder / "kubelet.yaml"
        config.write_text(yaml.safe_dump(_KUBELET | self.runtime.kubelet_settings))
        flags = [f"--config={config}", f"--kubeconfig={self.plane.kubeconfig}"]
        flags.append(f"--hostname-override={NODE}")
        command = [str(binaries / "kubelet"), *flags, *self.runtime.kubelet_flags]
        self.kubelet = self._launch(Child("kubelet", command, self.folder))
        self._cleanup.callback(self.stop_agent)
        await self._make_account()
        await broker.wait_until(self._broker.ready)
        await self._until_node(
            self.kubelet,
            lambda status: (
                {"type": "Ready", "status": "True"}.items() <= status["conditions"][-1].items()
            ),
        )

    def new_agent(
        self, cards: int, *flags: str, variant: str = "plain", source: Path | None = None
    ) -> Child:
        """An agent with topics and a state folder of its own, not yet started. `source` has its code."""
        self.stop_agent()
        run = uuid.uuid4().hex[:8]
        self.kafka = KafkaSettings(address=self._broker.address, topic_prefix=run)
        command = [
            *(sys.executable, "-m", "tests.kubelet.rig.agent", str(cards), variant, "agent"),
            *(f"--node={NODE}", f"--kubeconfig={self._agent_kubeconfig}"),
            *(f"--kafka={self.kafka.address}", f"--topic-prefix={run}"),
            *(f"--state-dir={self.folder / run}", "--bind-deadline-seconds=0"),
            *(*self._mps_flags, *flags),
        ]
        env = {key: value for key, value in os.environ.items() if not key.startswith("GRPC_")}
        if source:
            env |= {"PYTHONPATH": str(source), "PYTHONSAFEPATH": "1"}
        self.agent = Child(f"agent-{run}", command, self.folder, env)
        if "--holder" in flags:
            command = [sys.executable, "-m", "gpubus.holder", f"--state-dir={self.folder / run}"]
            self.holder = Child(f"holder-{run}", command, self.folder, env)
        return self.agent

    async def start_agent(self, cards: int, *flags: str, **options: Any) -> Child:
        agent = self.new_agent(cards, *flags, **options)
        await self.until_offered(0)
        for child in filter(None, (self.holder, agent)):
            child.start()
        await self._until_node(agent, lambda status: _offered(status) > 0)
        return agent

    def stop_agent(self) -> None:
        for child in filter(None, (self.agent, self.holder)):
            child.stop()
        self.holder = None

    async def until_offered(self, devices: int) -> None:
        await self._until_node(self.kubelet, lambda status: _offered(status) == devices)

    async def _until_node(self, cause: Child, holds: Callable[[Any], bool]) -> None:
        async with self.api() as api:

            async def probe() -> bool:
                with contextlib.suppress(ApiError):
                    node = json.loads(await api.call("GET", f"/api/v1/nodes/{NODE}"))
                    return holds(node["status"])
                return False

            await cause.wait_until(probe)

    def api(self) -> contextlib.AbstractAsyncContextManager[KubeClient]:
        return KubeClient.connect(self.plane.kubeconfig)

    async def _make_account(self) -> None:
        """The agent gets no more rights than docs/node.md gives its account."""
        accounts = "/api/v1/namespaces/default/serviceaccounts"
        rbac, named = "/apis/rbac.authorization.k8s.io/v1", {"metadata": {"name": "agent"}}
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": "agent"},
            "subjects": [{"kind": "ServiceAccount", "name": "agent", "namespace": "default"}],
        }
        async with self.api() as api:
            plain = {"metadata": {"name": "default"}, "automountServiceAccountToken": False}
            await api.call("POST", accounts, plain)  # No pod is admitted without it.
            await api.call("POST", accounts, named)
            await api.call("POST", f"{rbac}/clusterroles", named | {"rules": _AGENT_RULES})
            await api.call("POST", f"{rbac}/clusterrolebindings", named | binding)
            reply = await api.call("POST", f"{accounts}/agent/token", {"spec": {}})
        config = yaml.safe_load(self.plane.kubeconfig.read_text())
        config["users"][0]["user"] = {"token": json.loads(reply)["status"]["token"]}
        self._agent_kubeconfig.write_text(yaml.safe_dump(config))

    def _launch(self, child: Child) -> Child:
        self._cleanup.callback(child.stop)
        child.start()
        return child


def _add_secured_listener(broker: Broker, plane: FullPlane, folder: Path) -> str:
    """It wants TLS, the plane's pair as a client certificate, and a password. Gives its address."""
    address, pair = f"{HOST}:{free_port()}", folder / "pair.pem"
    pair.write_bytes(plane.key_file.read_bytes() + plane.cert_file.read_bytes())
    login = f'PlainLoginModule required user_{KAFKA_LOGIN["username"]}="{KAFKA_LOGIN["password"]}";'
    for key in ("listeners", "advertised.listeners"):
        broker.properties[key] += f",SASL_SSL://{address}"
    broker.properties["listener.security.protocol.map"] += ",SASL_SSL:SASL_SSL"
    own = {
        "sasl.enabled.mechanisms": "PLAIN",
        "plain.sasl.jaas.config": f"org.apache.kafka.common.security.plain.{login}",
        "ssl.client.auth": "required",
        **{f"ssl.{store}store.type": "PEM" for store in ("key", "trust")},
        "ssl.keystore.location": str(pair),
        "ssl.truststore.location": str(plane.cert_file),
    }
    broker.properties |= {f"listener.name.sasl_ssl.{key}": value for key, value in own.items()}
    return address


def _offered(status: Any) -> int:
    return int(status["allocatable"].get(GPU_RESOURCE, 0))


@contextlib.contextmanager
def running_rig(folder: Path, runtime: Any = None) -> Iterator[Rig]:
    with contextlib.ExitStack() as cleanup:
        rig = Rig(folder, cleanup, runtime or cri.FakeRuntime())
        asyncio.run(rig.start())
        yield rig
