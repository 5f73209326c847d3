"""Adds up recent GPU-hours from gpubus's topics. It needs aiokafka and nothing of gpubus.

It shows how to read the topics. For a bill, use `gpubus report`.
"""

import argparse
import asyncio
import contextlib
import json
import math
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError


async def read(kafka: str, topic: str) -> AsyncIterator[Any]:
    """All that the topic holds now, with no consumer group."""
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka)
    consumer = AIOKafkaConsumer(bootstrap_servers=kafka, auto_offset_reset="earliest")
    try:
        await admin.start()
        # Asking for it by name could create it.
        found = [each for each in await admin.describe_topics() if each["topic"] == topic]
        if not found:
            raise KafkaError(f"there is no topic {topic}")
        parts = [TopicPartition(topic, each["partition"]) for each in found[0]["partitions"]]
        await consumer.start()
        consumer.assign(parts)
        for part, end in (await consumer.end_offsets(parts)).items():
            # Compaction leaves holes, so go by position and not by the records' offsets.
            while await consumer.position(part) < end:
                for record in (await consumer.getmany(part, timeout_ms=500)).get(part, ()):
                    yield record
    finally:
        await admin.close()
        with contextlib.suppress(asyncio.CancelledError):  # aiokafka can leak one here.
            await consumer.stop()


async def kept_hours(kafka: str, topic: str) -> float:
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka)
    try:
        await admin.start()
        (reply,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
    finally:
        await admin.close()
    config = {entry[0]: entry[1] for resource in reply.resources for entry in resource[4]}
    kept_ms = int(config.get("retention.ms", -1))
    return kept_ms / 3_600_000 if kept_ms >= 0 else math.inf


async def gpu_hours(kafka: str, prefix: str, since: float) -> tuple[dict[str, float], list[str]]:
    """The hours by namespace, and the pods that could not be counted."""
    tenures: dict[str, Any] = {}  # By UID, so a duplicate changes nothing.
    async for record in read(kafka, f"{prefix}.decisions"):
        event = parse(record.value)
        if event.get("kind") == "stopped":  # It repeats all that `started` said.
            tenures[event["pod_uid"]] = event
        elif event.get("kind") == "started":
            tenures.setdefault(event["pod_uid"], event)

    nodes = {
        (r.key or b"").decode(errors="replace"): r
        async for r in read(kafka, f"{prefix}.pod-resources")
    }
    last_seen = {
        (node, f"{pod['namespace']}/{pod['name']}"): record.timestamp / 1000
        for node, record in nodes.items()
        if record.value is not None  # A node that has left.
        for pod in parse(record.value).get("pods", ())
    }

    hours: dict[str, float] = defaultdict(float)
    gaps = []
    # Newest first: of pods that have had the same name, only the last can be the one listed.
    for event in sorted(tenures.values(), key=lambda event: event["started_at"], reverse=True):
        seen = last_seen.pop((event["node"], event["pod"]), None)
        end = seconds(event["stopped_at"]) if event["stopped_at"] else seen
        if end is None or event["gpu_share"] is None:
            gaps.append(f"{event['pod']}: its {'size' if end else 'end'} is not on record")
        elif end >= since:
            held = max(0, end - max(since, seconds(event["started_at"])))
            hours[event["pod"].partition("/")[0]] += event["gpu_share"] * held / 3600
    gaps += [f"{pod}: its start is not on record; it counts once it stops" for _, pod in last_seen]
    return hours, gaps


def parse(value: bytes | None) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(event := json.loads(value or b""), dict):
            return event
    print("skipped a record that is no JSON object", file=sys.stderr)
    return {}


def seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kafka", default="127.0.0.1:9092")
    parser.add_argument("--topic-prefix", default="gpubus")
    parser.add_argument("--hours", type=float, default=24, help="how far back; the topic keeps 168")
    args = parser.parse_args()
    try:
        asking = kept_hours(args.kafka, f"{args.topic_prefix}.decisions")
        if args.hours > (kept := asyncio.run(asyncio.wait_for(asking, timeout=60))):
            sys.exit(f"decisions are kept for {kept:g} hours; for more, use `gpubus report`")
        work = gpu_hours(args.kafka, args.topic_prefix, time.time() - args.hours * 3600)
        hours, gaps = asyncio.run(asyncio.wait_for(work, timeout=600))
    except (KafkaError, TimeoutError) as error:
        sys.exit(f"cannot read {args.kafka} ({error!r}); check --kafka and --topic-prefix")
    print(f"{'NAMESPACE':30} {'GPU-HOURS':>10}")
    for namespace, total in sorted(hours.items()):
        print(f"{namespace:30} {total:10.3f}")
    for gap in sorted(gaps):
        print(f"not counted: {gap}", file=sys.stderr)


if __name__ == "__main__":
    main()
