"""A month's report from real Kafka, against a bare read of the same records."""

import argparse
import asyncio
import heapq
import os
import random
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator

import msgspec
import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from msgspec.structs import replace

from benchmarks import rig
from benchmarks.beacons import CARDS, node_name
from benchmarks.meters import peak_mib
from consumers.accounting.keeper import ROUND_S, records
from consumers.accounting.report import read_report
from gpubus.cli.running import tune_collector
from pipeline.accounts import CLOSING_EVERY_S, KEY, HeldGpu, Owner, Tenure, Watched
from pipeline.bus.kafka import KafkaBus
from pipeline.bus.kafka_topics import ensure_topics
from pipeline.bus.settings import KafkaSettings
from pipeline.topics import Topic

TARGET = 3
_TEAMS = 50
_MODELS = ("Tesla T4", "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3")
_BY = ("namespace", "model")


class Month:
    """Every card always has one pod, and a new one follows each that ends."""

    def __init__(self, nodes: int, pods: int, days: float) -> None:
        self.until = time.time() // CLOSING_EVERY_S * CLOSING_EVERY_S
        self.since = self.until - days * 86400
        self._slots = nodes * CARDS
        self._mean_life_s = days * 86400 * self._slots / max(1, pods - self._slots)
        self._random = random.Random(1)
        self.pods = 0
        self.gpu_hours: dict[str, float] = defaultdict(float)

    def drafts(self) -> Iterator[Tenure | Watched]:
        running = [self._begin(slot, self.since) for slot in range(self._slots)]
        heapq.heapify(running)
        for number in range(int((self.until - self.since) / ROUND_S) + 1):
            now = self.since + number * ROUND_S
            closing, news = now % CLOSING_EVERY_S == 0, {}
            while running[0][0] < now:
                end, slot, tenure = running[0]
                yield replace(_as_of(tenure, end), ended=True)
                news[slot] = self._begin(slot, end)
                heapq.heapreplace(running, news[slot])
            yield from (_as_of(each, now) for *_, each in (running if closing else news.values()))
            yield Watched(now - ROUND_S, now, closing, ("team",), owners=True)

    def _begin(self, slot: int, start: float) -> tuple[float, int, Tenure]:
        rng, (node, index) = self._random, divmod(slot, CARDS)
        end = round(start + 1 + rng.expovariate(1 / self._mean_life_s), 3)
        team, share = f"team-{rng.randrange(_TEAMS)}", rng.choice((0.25, 0.5, 1.0))
        uid = str(uuid.UUID(int=rng.getrandbits(128)))
        self.pods += 1
        self.gpu_hours[team] += share * (min(end, self.until) - start) / 3600
        tenure = Tenure(
            uid=uid,
            pod=f"{team}/trainer-{uid[:13]}",
            node=node_name(node),
            start=start,
            until=start,
            gpus=(HeldGpu(_MODELS[node % len(_MODELS)], share, index),),
            labels={"team": team},
            peak_mib=rng.randrange(15_000),
            streak_s=0.0,
            owner=Owner(("research", team), f"user-{rng.randrange(500)}", f"Job/trainer-{uid[:8]}"),
        )
        return end, slot, tenure


def _as_of(tenure: Tenure, now: float) -> Tenure:
    age = round(now - tenure.start, 1)
    return replace(
        tenure,
        until=now,
        measured_s=age,
        watched_s=age,
        used_gpu_s=round(age * 0.4, 1),
        idle_s=round(age * 0.3, 1),
        sampled_at=now,
        guaranteed_s=round(age * 0.6, 3),
    )


async def write(settings: KafkaSettings, month: Month) -> tuple[int, int]:
    """Returns the number of records and their bytes."""
    await ensure_topics(settings, Topic)
    producer = AIOKafkaProducer(**settings.client_options() | {"request_timeout_ms": 120_000})
    count = size = 0
    async with producer:
        for value, _ in records(month.drafts()):
            await producer.send(settings.topic_name(Topic.ACCOUNTS), value, KEY.encode())
            count, size = count + 1, size + len(value)
    return count, size


async def bare_read(settings: KafkaSettings, each: Callable[[bytes], object]) -> None:
    name = settings.topic_name(Topic.ACCOUNTS)
    parts = [TopicPartition(name, number) for number in range(settings.partitions)]
    options = {"auto_offset_reset": "earliest", "max_partition_fetch_bytes": 4 * 2**20}
    async with AIOKafkaConsumer(**settings.client_options(), **options) as consumer:
        consumer.assign(parts)
        for part, end in (await consumer.end_offsets(parts)).items():
            while await consumer.position(part) < end:
                for record in (await consumer.getmany(timeout_ms=100, max_records=500)).get(
                    part, ()
                ):
                    each(record.value)


async def measured(work: Awaitable[object]) -> tuple[float, float, float]:
    """Its CPU seconds, its seconds, and the most CPU time between two ticks of a 1 ms timer."""
    task, longest = asyncio.ensure_future(work), 0.0
    cpu, wall = time.process_time(), time.monotonic()
    while not task.done():
        before = time.process_time()
        await asyncio.sleep(0.001)
        longest = max(longest, time.process_time() - before)
    await task
    return time.process_time() - cpu, time.monotonic() - wall, longest


async def run(nodes: int, pods: int, days: float) -> bool:
    tune_collector()
    month, found = Month(nodes, pods, days), defaultdict[str, float](float)

    async def report() -> None:
        made = await read_report(KafkaBus(settings), month.since, month.until, _BY, now=time.time())
        for item in made.items:
            found[str(item["namespace"])] += float(item["gpu_hours"] or 0)

    async with rig.kafka() as address:
        settings = KafkaSettings(address=address)
        count, size = await write(settings, month)
        print(f"{nodes} nodes, {month.pods} pods, {days:g} days: {count} records, {size >> 20} MiB")
        before = peak_mib(os.getpid())
        cpu_s, wall_s, hold_s = await measured(report())
        grown = peak_mib(os.getpid()) - before
        print(
            f"The report: {cpu_s:.1f} s of CPU in {wall_s:.1f} s, and {grown} MiB more at its peak"
        )
        print(f"It held the event loop for {hold_s * 1000:.0f} ms at most")
        bare_s, *_ = await measured(bare_read(settings, len))
        parsed_s, *_ = await measured(bare_read(settings, msgspec.json.decode))
    error = max(abs(found[team] / hours - 1) for team, hours in month.gpu_hours.items())
    print(
        f"A bare read: {bare_s:.1f} s of CPU, so the report takes {cpu_s / bare_s:.2f} times that"
    )
    print(f"With its JSON parsed: {parsed_s:.1f} s, so {cpu_s / parsed_s:.2f} times")
    print(f"The worst team's hours are off by {error:.6%}")
    met = cpu_s <= TARGET * bare_s and error < 1e-6
    print(f"The target of {TARGET} bare reads is {'met' if met else 'MISSED'}.")
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=1_000_000)
    parser.add_argument("--days", type=float, default=30)
    sys.exit(not uvloop.run(run(**vars(parser.parse_args()))))
