"""What only Kafka has: topic settings, recreated topics, TLS and SASL."""

import asyncio
import base64
import contextlib
import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from gpubus.local.broker import Broker
from gpubus.local.certificate import write_certificate
from gpubus.local.process import HOST, free_port
from pipeline.bus.base import BusError
from pipeline.bus.kafka import KafkaBus
from pipeline.bus.kafka_topics import ensure_topics
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import UsageError
from pipeline.topics import ESSENTIAL, Topic, initial_config
from tests.support.bus import latest
from tests.support.kafka import native


async def test_many_may_create_the_topics_at_once(kafka_settings, admin):
    await asyncio.gather(*(ensure_topics(kafka_settings) for _ in range(4)))
    names = [kafka_settings.topic_name(topic) for topic in ESSENTIAL]
    (reply,) = await admin.describe_configs(
        [ConfigResource(ConfigResourceType.TOPIC, n) for n in names]
    )
    configs = {r[3].partition(".")[2]: {e[0]: e[1] for e in r[4]} for r in reply.resources}
    assert {name: config["cleanup.policy"] for name, config in configs.items()} == {
        "gpus": "compact",
        "pod-resources": "compact",
        "heartbeats": "compact",
        "usage": "delete",
        "decisions": "delete",
    }
    assert {config["message.timestamp.type"] for config in configs.values()} == {"LogAppendTime"}


WRONG_TOPICS = {
    "not compacted": (4, {"cleanup.policy": "delete"}, "set cleanup.policy=compact"),
    "also aged out": (4, {"cleanup.policy": "compact,delete"}, "set cleanup.policy=compact"),
    "dated by nodes": (4, {"message.timestamp.type": "CreateTime"}, "=LogAppendTime"),
    "another partition count": (2, {}, "has 2 partitions, not 4"),
}


@pytest.mark.parametrize(("count", "config", "cure"), WRONG_TOPICS.values(), ids=list(WRONG_TOPICS))
async def test_a_wrong_topic_is_refused(kafka_settings, admin, count, config, cure):
    name = kafka_settings.topic_name(Topic.GPUS)
    await admin.create_topics(
        [NewTopic(name, count, 1, topic_configs=initial_config(Topic.GPUS) | config)]
    )
    with pytest.raises(UsageError, match=cure):
        await KafkaBus(kafka_settings).start()


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
async def test_a_topic_that_the_broker_compresses_is_read(kafka_settings, admin, codec):
    config = initial_config(Topic.GPUS) | {"compression.type": codec}
    name = kafka_settings.topic_name(Topic.GPUS)
    await admin.create_topics([NewTopic(name, 4, 1, topic_configs=config)])
    sent = {"small": b"x", "of many blocks": bytes(range(256)) * 800, "erased": None}
    async with contextlib.aclosing(KafkaBus(kafka_settings)) as bus:
        for key, value in sent.items():
            await bus.publish(Topic.GPUS, key, value)
        assert await latest(bus, Topic.GPUS) == sent


async def test_a_refused_creation_is_not_overlooked(kafka_settings):
    with pytest.raises(UsageError, match="--kafka-replication"):
        await ensure_topics(replace(kafka_settings, replication=3))


@pytest.mark.parametrize("fixed", ["segment.bytes", "retention.ms", "cleanup.policy"])
async def test_a_managed_broker_may_keep_settings_to_itself(kafka_settings, monkeypatch, fixed):
    """A broker's policy is a Java class, so here its answer is given at the client's edge."""
    create, made = AIOKafkaAdminClient.create_topics, {}

    async def under_a_policy(self, topics):
        allowed = [each for each in topics if fixed not in each.topic_configs]
        errors = (await create(self, allowed)).topic_errors if allowed else []
        for each in allowed:
            made.setdefault(each.name.partition(".")[2], each.topic_configs)
        refused = [(each.name, 44, f"{fixed} is fixed") for each in topics if each not in allowed]
        return SimpleNamespace(topic_errors=errors + refused)

    monkeypatch.setattr(AIOKafkaAdminClient, "create_topics", under_a_policy)
    if fixed == "cleanup.policy":
        with pytest.raises(UsageError, match=r"cleanup\.policy is fixed; .* by hand"):
            await ensure_topics(kafka_settings)
        return
    await ensure_topics(kafka_settings)
    assert made["gpus"]["cleanup.policy"] == "compact"
    assert ("retention.ms" in made["usage"]) == (fixed == "segment.bytes")


async def test_a_recreated_topic_starts_a_new_replay(kafka_settings, admin):
    async with contextlib.aclosing(KafkaBus(kafka_settings)) as bus:
        for _ in range(5):
            await bus.publish(Topic.GPUS, "a", b"old")
        async with contextlib.aclosing(bus.follow([Topic.GPUS])) as batches:
            while not (await anext(batches)).replayed:
                pass
            await admin.delete_topics([kafka_settings.topic_name(Topic.GPUS)])
            await asyncio.sleep(1)
            await bus.aclose()
            await bus.publish(Topic.GPUS, "a", b"new")
            while not (await anext(batches)).reset:
                pass
            while not (batch := await anext(batches)).records:
                pass
    assert [record.value for record in batch.records] == [b"new"]


async def test_with_no_broker_a_send_fails_and_a_follower_is_blind():
    bus = KafkaBus(KafkaSettings(address=f"{HOST}:{free_port()}"))
    with pytest.raises(BusError, match="check that it runs"):
        await bus.publish(Topic.GPUS, "a", b"x")
    async with contextlib.aclosing(bus.follow([Topic.GPUS])) as batches:
        seen = [await anext(batches) for _ in range(3)]
    assert {(batch.current, batch.replayed) for batch in seen} == {(frozenset(), False)}


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """Settings for a broker's listener that wants TLS, a client certificate and a password."""
    folder = tmp_path_factory.mktemp("sécurisé")
    cert, key, both = folder / "tls.crt", folder / "tls.key", folder / "both.pem"
    write_certificate(cert, key)
    both.write_text(key.read_text() + cert.read_text())
    broker, address = Broker(folder), f"{HOST}:{free_port()}"
    for name in ("listeners", "advertised.listeners"):
        broker.properties[name] += f",SECURE://{address}"
    broker.properties["listener.security.protocol.map"] += ",SECURE:SASL_SSL"
    login = 'org.apache.kafka.common.security.plain.PlainLoginModule required user_bus="s3cret";'
    unsigned = 'org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'  # fmt: skip
    broker.properties |= {
        "compression.type": "lz4",  # The topics inherit it.
        "sasl.enabled.mechanisms": "PLAIN,OAUTHBEARER",
        "listener.name.secure.oauthbearer.sasl.jaas.config": unsigned,
        "listener.name.secure.plain.sasl.jaas.config": login,
        "listener.name.secure.ssl.client.auth": "required",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(both),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": str(cert),
    }
    with native(broker):
        yield KafkaSettings(
            address=address,
            ca_file=cert,
            cert_file=cert,
            key_file=key,
            sasl_mechanism="PLAIN",
            sasl_username="bus",
            sasl_password="s3cret",
        )


async def test_tls_and_sasl(secured):
    async with contextlib.aclosing(KafkaBus(secured)) as bus:
        await bus.publish(Topic.GPUS, "a", b"secured")
        assert await latest(bus, Topic.GPUS) == {"a": b"secured"}


def unsigned_token(seconds_left):
    parts = ({"alg": "none"}, {"sub": "bus", "exp": time.time() + seconds_left})
    return "".join(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") + "." for p in parts)  # fmt: skip


async def test_a_token_is_read_again_once_it_has_been_renewed(secured, tmp_path):
    (file := tmp_path / "token").write_text(unsigned_token(-3600))
    login = {"sasl_mechanism": "OAUTHBEARER", "sasl_username": None, "sasl_password": None}
    settings = replace(secured, **login, sasl_token_file=file, topic_prefix="token")
    with pytest.raises(BusError, match="TLS and SASL settings"):
        await KafkaBus(settings).start()
    file.write_text(unsigned_token(3600) + "\r\n")
    async with contextlib.aclosing(KafkaBus(settings)) as bus:
        await bus.publish(Topic.GPUS, "a", b"borne")
        assert await latest(bus, Topic.GPUS) == {"a": b"borne"}


WRONG_SECURITY = {
    "password": {"sasl_password": "hunter2"},
    "authority": {"ca_file": None},
    "no client certificate": {"cert_file": None, "key_file": None},
}


@pytest.mark.parametrize("change", WRONG_SECURITY.values(), ids=list(WRONG_SECURITY))
async def test_wrong_security_settings_are_named(secured, change):
    with pytest.raises(BusError, match="TLS and SASL settings") as caught:
        await KafkaBus(replace(secured, **change)).start()
    assert "hunter2" not in str(caught.value)
