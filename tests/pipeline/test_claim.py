"""`gpubus up --kafka` keeps out of another cluster's topics."""

import asyncio
import contextlib
import subprocess
import sys
from dataclasses import replace

import pytest

from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.local.claim import claim_topics
from gpubus.sim.nvml import cards_of
from pipeline.bus.kafka import KafkaBus
from pipeline.bus.kafka_topics import ensure_topics
from pipeline.bus.settings import KafkaSettings
from pipeline.errors import UsageError
from pipeline.events import Card, GpuSnapshot, encode
from pipeline.topics import Topic
from tests.support.bus import latest

REAL = Card(index=0, uuid="GPU-5e1f0c52-0000-0000-0000-000000000000", model="Tesla T4")
SIMULATED = cards_of(NodeSpec(name="a", gpus=(GpuSpec(model="T4"),) * 2))[1].facts


@pytest.fixture
def by_default(kafka_settings, monkeypatch):
    """The broker is shared with other tests, so the test's own prefix plays the default one."""
    monkeypatch.setattr(KafkaSettings, "topic_prefix", kafka_settings.topic_prefix)
    return kafka_settings


async def report(settings, card):
    record = encode(GpuSnapshot(node="a", boot_id="b", seq=1, mode="share", cards=(card,)))
    async with contextlib.aclosing(KafkaBus(settings)) as bus:
        await bus.publish(Topic.GPUS, "a", record)
    return record


async def test_default_topics_of_a_cluster_with_no_node_yet_are_refused(by_default, tmp_path):
    await ensure_topics(by_default)
    for _ in range(2):  # A refusal leaves no mark that would let the next try in.
        with pytest.raises(UsageError, match=r"were not made by the stack of .*--topic-prefix"):
            await claim_topics(by_default, tmp_path)
    await claim_topics(replace(by_default, topic_prefix=f"{by_default.topic_prefix}-2"), tmp_path)


async def test_a_stack_gets_its_topics_again_until_a_real_node_is_there(by_default, tmp_path):
    await claim_topics(by_default, tmp_path)
    await report(by_default, SIMULATED)
    await claim_topics(by_default, tmp_path)
    with pytest.raises(UsageError, match="were not made by"):
        await claim_topics(by_default, tmp_path / "another")
    await report(by_default, REAL)
    with pytest.raises(UsageError, match="hold the real node a"):
        await claim_topics(by_default, tmp_path)


async def test_up_leaves_a_real_node_alone_under_any_prefix(kafka_settings, tmp_path):
    record = await report(kafka_settings, REAL)
    flags = f"--kafka={kafka_settings.address}", f"--topic-prefix={kafka_settings.topic_prefix}"
    command = (sys.executable, "-m", "gpubus", "up", f"--dir={tmp_path}", *flags)
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, timeout=90)
    assert (done.returncode, b"hold the real node a" in done.stderr) == (2, True)
    assert await latest(KafkaBus(kafka_settings), Topic.GPUS) == {"a": record}
