"""Creating the topics, and refusing ones whose settings would lose or misdate records."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    InvalidConfigurationError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    for_code,
)

from pipeline.bus.base import BusError
from pipeline.bus.kafka_client import admin_call
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import UsageError
from pipeline.topics import ACCOUNTS_KEPT_DAYS, ESSENTIAL, Topic, initial_config, required_config

log = logging.getLogger(__name__)

_SETTINGS_REFUSED = (PolicyViolationError.errno, InvalidConfigurationError.errno)
_STEPS = 3


async def check_accounts_topic(settings: KafkaSettings) -> None:
    """Like `ensure_topics`, but it is an error too if the broker would drop accounts early."""
    name = settings.topic_name(Topic.ACCOUNTS)
    config = (await ensure_topics(settings, [Topic.ACCOUNTS]))[name]
    wanted_ms = initial_config(Topic.ACCOUNTS)["retention.ms"]
    if 0 <= (kept_ms := int(config.get("retention.ms") or -1)) < int(wanted_ms):
        raise UsageError(
            f"topic {name} is kept for {kept_ms / 86_400_000:.3g} days, not {ACCOUNTS_KEPT_DAYS}; "
            f"set retention.ms={wanted_ms} on it"
        )
    if (most := int(config.get("retention.bytes") or -1)) >= 0:
        raise UsageError(
            f"topic {name} drops its oldest records beyond {most:,} bytes; "
            "set retention.bytes=-1 on it"
        )


async def ensure_topics(
    settings: KafkaSettings, wanted: Iterable[Topic] = ESSENTIAL
) -> Mapping[str, Mapping[str, str]]:
    """Create those that are missing, and check all. Returns each one's settings, by name."""
    topics = {settings.topic_name(topic): topic for topic in wanted}
    async with admin_call(settings, 15) as admin:
        counts = await partition_counts(admin)
        if missing := {name: topic for name, topic in topics.items() if name not in counts}:
            await _create(admin, missing, settings)
        while not all(counts.get(name) for name in topics):
            await asyncio.sleep(0.1)
            counts = await partition_counts(admin)
        configs = await _checked_configs(admin, topics)
    for name in topics:
        if counts[name] != settings.partitions:
            raise UsageError(
                f"topic {name} has {counts[name]} partitions, not {settings.partitions}, and a "
                "node's records must share one partition number; set --kafka-partitions to the "
                "count that the other topics have, or delete this topic so that it is made again"
            )
    return configs


async def partition_counts(admin: Any) -> dict[str, int]:
    # Naming a topic here would let a default broker create it, uncompacted.
    return {entry["topic"]: len(entry["partitions"]) for entry in await admin.describe_topics()}


async def _create(admin: Any, topics: dict[str, Topic], settings: KafkaSettings) -> None:
    brokers = len((await admin.describe_cluster())["brokers"])
    replication = settings.replication or max(1, min(3, brokers))
    for step, configs in enumerate(zip(*map(_configs, topics.values()), strict=True), 1):
        wanted = [
            NewTopic(name, settings.partitions, replication, topic_configs=config)
            for name, config in zip(topics, configs, strict=True)
        ]
        errors = (await admin.create_topics(wanted)).topic_errors
        refused = [each for each in errors if each[1] not in (0, TopicAlreadyExistsError.errno)]
        for name, code, message in refused:
            if code not in _SETTINGS_REFUSED or step == _STEPS:
                raise _refusal(f"create topic {name}", code, message)
            log.warning("Kafka refused the settings of %s (%s); asking for fewer", name, message)
        if not refused:
            return


def _configs(topic: Topic) -> tuple[dict[str, str], ...]:
    """What to ask for, and what to ask for next where a managed broker has rules of its own."""
    full, required = initial_config(topic), required_config(topic).keys()
    kept = (full.keys(), required | {"retention.ms", "compression.type"}, required)
    return tuple({key: full[key] for key in full if key in keys} for keys in kept)


async def _checked_configs(admin: Any, topics: dict[str, Topic]) -> dict[str, dict[str, str]]:
    configs = {}
    wanted = [ConfigResource(ConfigResourceType.TOPIC, name) for name in topics]
    for response in await admin.describe_configs(wanted):
        for code, message, _, name, entries in response.resources:
            if code:
                raise _refusal(f"describe topic {name}", code, message)
            found = configs[name] = {entry[0]: entry[1] for entry in entries}
            for key, (value, harm) in required_config(topics[name]).items():
                if found.get(key) != value:
                    raise UsageError(
                        f"topic {name} has {key}={found.get(key)}, so {harm}; "
                        f"set {key}={value} on it and start again"
                    )
    return configs


def _refusal(action: str, code: int, message: str | None) -> BusError | UsageError:
    error = for_code(code)
    text = f"Kafka would not {action}: {message or error.__name__}"
    if error.retriable:
        return BusError(text)
    if code in _SETTINGS_REFUSED:
        return UsageError(f"{text}; check --kafka-replication, or create the topics by hand")
    return UsageError(f"{text}; check --kafka-replication and this user's rights on the topic")
