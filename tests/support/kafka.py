"""A real broker: in a container where a Docker engine answers, otherwise with plain java."""

import asyncio
import contextlib

import docker

from gpubus.local.broker import Broker
from gpubus.local.install import KAFKA_VERSION


def docker_answers():
    try:
        with contextlib.closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except (docker.errors.DockerException, OSError):
        return False


def running_kafka(folder):
    broker = Broker(folder)
    broker.properties |= {  # So that a test can forbid a topic of its own.
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
    }
    return in_container(broker) if docker_answers() else native(broker)


@contextlib.contextmanager
def native(broker):
    with asyncio.run(broker.prepare()) as child:
        asyncio.run(child.wait_until(broker.ready))
        yield broker.address


@contextlib.contextmanager
def in_container(broker):
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    host, port = broker.address.split(":")
    properties = broker.properties | {
        "listeners": "PLAINTEXT://:9092,CONTROLLER://localhost:9093",
        "controller.quorum.voters": "1@localhost:9093",
        "log.dirs": "/tmp/kafka-logs",
    }
    container = DockerContainer(f"apache/kafka:{KAFKA_VERSION}")
    container.with_bind_ports(9092, (host, int(port)))
    for key, value in properties.items():
        container.with_env("KAFKA_" + key.upper().replace(".", "_"), value)
    with container.waiting_for(LogMessageWaitStrategy("Kafka Server started")):
        yield broker.address
