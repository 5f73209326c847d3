"""One Kafka broker in KRaft mode, run with plain java."""

import base64
import uuid
from collections.abc import Mapping
from pathlib import Path

from gpubus.local import install
from gpubus.local.process import HOST, Child, free_port
from pipeline.bus.base import BusError
from pipeline.bus.kafka_client import admin_call
from pipeline.bus.settings import KafkaSettings


class Broker:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.address = f"{HOST}:{free_port()}"
        controller = f"{HOST}:{free_port()}"
        self.properties = {
            "process.roles": "broker,controller",
            "node.id": "1",
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://{self.address}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "log.dirs": str(folder / "kafka"),
            "offsets.topic.replication.factor": "1",
            "auto.create.topics.enable": "false",
        }

    async def prepare(self) -> Child:
        """Install Kafka and format its storage. Returns the broker, not yet started."""
        config = self._folder / "kafka.properties"
        config.write_bytes(_properties(self.properties))
        java: list[str | Path] = [
            await install.java(),
            "-Xmx512m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-Dlog4j2.level=INFO",
            *("-cp", await install.kafka_jars() / "*"),
        ]
        cluster = base64.b32encode(uuid.uuid4().bytes).decode()[:21] + "A"
        arguments = ["format", f"--cluster-id={cluster}", f"--config={config}"]
        tool = Child("kafka-format", [*java, "kafka.tools.StorageTool", *arguments], self._folder)
        with tool:
            await tool.finish()
        return Child("kafka", [*java, "kafka.Kafka", config], self._folder)

    async def ready(self) -> bool:
        try:
            async with admin_call(KafkaSettings(address=self.address), 5) as admin:
                return bool((await admin.describe_cluster())["brokers"])
        except BusError:
            return False


def _properties(values: Mapping[str, str]) -> bytes:
    """Java reads these as Latin-1 with escapes, and a folder's name may hold anything."""

    def escaped(text: str) -> str:
        units = memoryview(text.encode("utf-16")[2:]).cast("H")
        return "".join(chr(u) if 32 <= u < 127 and u != 92 else f"\\u{u:04x}" for u in units)

    return "".join(f"{key}={escaped(value)}\n" for key, value in values.items()).encode()
