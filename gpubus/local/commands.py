"""The `gpubus` commands of a stack over Kafka. docker-compose.yml runs the same ones."""

import re
from pathlib import Path
from typing import NamedTuple

from gpubus.local.custom_resources import NAMESPACE
from gpubus.local.process import HOST
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import UsageError

KUBECONFIG = "kubeconfig"
CERT_FILE = "tls.crt"
KEY_FILE = "tls.key"
NODE_FILE = "nodes.json"


class Ports(NamedTuple):
    server: int
    webhook: int
    faults: int


def read_ports(text: str) -> Ports:
    match = re.fullmatch(r"(\d{1,5}),(\d{1,5}),(\d{1,5})", text, re.ASCII)
    numbers = [int(number) for number in match.groups()] if match else []
    if len({number for number in numbers if 0 < number < 65536}) != len(Ports._fields):
        raise UsageError(
            f"--external-ports: {text!r} is not three different ports; write it as 8080,8443,8081"
        )
    return Ports(*numbers)


def server_command(run_dir: Path, kafka: KafkaSettings, ports: Ports, policy: str) -> list[str]:
    return [
        "serve",
        *_shared(run_dir, kafka),
        f"--host={HOST}",
        f"--port={ports.server}",
        f"--policy={policy}",
        f"--mirror-namespace={NAMESPACE}",
        f"--webhook-port={ports.webhook}",
        f"--tls-cert-file={run_dir / CERT_FILE}",
        f"--tls-key-file={run_dir / KEY_FILE}",
    ]


def agents_command(run_dir: Path, kafka: KafkaSettings, ports: Ports) -> list[str]:
    nodes = str(run_dir / NODE_FILE)
    return ["simulate", *_shared(run_dir, kafka), f"--port={ports.faults}", nodes]


def _shared(run_dir: Path, kafka: KafkaSettings) -> list[str]:
    return [
        f"--kubeconfig={run_dir / KUBECONFIG}",
        f"--kafka={kafka.address}",
        f"--topic-prefix={kafka.topic_prefix}",
    ]
