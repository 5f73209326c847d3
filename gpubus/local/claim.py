"""Keeps a local stack out of the topics of another cluster on the same broker.

Its server would erase that cluster's node records, and write into its accounts.
"""

import asyncio
import contextlib
import hashlib
from pathlib import Path

from aiokafka.admin import NewTopic

from consumers.accounting.log import replayed
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.sim.nvml import cards_of
from pipeline.bus.base import BusError
from pipeline.bus.kafka import KafkaBus
from pipeline.bus.kafka_client import admin_call
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import UsageError
from pipeline.events import MAX_CARDS, Card, GpuSnapshot, MalformedError, decode
from pipeline.topics import Topic

_READ_WITHIN_S = 60


async def claim_topics(kafka: KafkaSettings, folder: Path) -> None:
    """Raises UsageError, with nothing written, if the topics may be another cluster's."""
    where = f"the topics {kafka.topic_prefix}.* at {kafka.address}"
    cure = "give the local stack topics of its own, as with --topic-prefix my-stack"
    # Nobody chose the default prefix, so it is ours only if this folder's stack had it first.
    digest = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:12]
    mark = f"{kafka.topic_prefix}.local-stack-{digest}"
    async with admin_call(kafka, 15) as admin:
        names = set(await admin.list_topics())
        used = names & set(map(kafka.topic_name, Topic))
        unmarked = kafka.topic_prefix == KafkaSettings.topic_prefix and mark not in names
        if unmarked and not used:
            await admin.create_topics([NewTopic(mark, 1, 1)])
    if unmarked and used:
        raise UsageError(f"{where} were not made by the stack of {folder}; {cure}")
    if kafka.topic_name(Topic.GPUS) in used and (node := await _real_node(kafka)):
        raise UsageError(f"{where} hold the real node {node}; {cure}")


async def _real_node(kafka: KafkaSettings) -> str | None:
    records = replayed(KafkaBus(kafka), Topic.GPUS, None)
    try:
        async with asyncio.timeout(_READ_WITHIN_S):
            latest = {record.key: record.value async for record in records}
    except TimeoutError:
        raise BusError(f"Kafka at {kafka.address} gives no records; check that it runs") from None
    for value in filter(None, latest.values()):
        with contextlib.suppress(MalformedError):
            node = decode(value, GpuSnapshot)
            if not all(_simulated(node.node, card) for card in node.cards[:1]):
                return node.node
    return None


def _simulated(node: str, card: Card) -> bool:
    """A simulated card's UUID follows from its node's name and its index."""
    gpus = (GpuSpec(model="any"),) * min(card.index + 1, MAX_CARDS)
    return card.uuid == cards_of(NodeSpec(name=node, gpus=gpus))[-1].uuid
