"""The `started` and `stopped` decisions, and the example that adds them up."""

import asyncio
import contextlib
import sys
from datetime import UTC, datetime, timedelta

import pytest

from consumers.accounting import record_tenures
from pipeline.bus.kafka import KafkaBus
from pipeline.bus.kafka_topics import ensure_topics
from pipeline.events import Decision, encode
from pipeline.topics import Topic
from tests.support.compose import ROOT
from tests.support.manifests import pod
from tests.support.world import FakeAgent, World

START = "2026-12-01T08:00:00Z"
SHARES = {
    "memory": ("share", {"mem": 4000}, 0.25),
    "memory, whatever the compute": ("share", {"mem": 4000, "cores": 60}, 0.25),
    "all of the compute": ("share", {"mem": 4000, "cores": 100}, 1),
    "parts of two cards": ("share", {"gpu": 2, "mem": 12000}, 1.5),
    "whole cards": ("share", {"gpu": 2}, 2),
    "cards that the kubelet picks": ("observe", {"gpu": 2}, 2),
}


@pytest.mark.parametrize(("mode", "limits", "share"), SHARES.values(), ids=list(SHARES))
def test_a_pods_share_is_a_number_of_gpus(mode, limits, share):
    world = World()
    world.add_node("a", 16000, 16000, mode=mode)
    record_tenures(world.view)
    world.schedule(pod(**limits))
    assert [each.kind for each in world.view.decisions.take(10) if each.gpu_share] == []
    world.update("p", status={"startTime": START})
    world.end("p")
    started, stopped = world.view.decisions.take(10)
    assert (started.kind, started.gpu_share) == ("started", share)
    assert (stopped.kind, stopped.gpu_share, stopped.started_at) == ("stopped", share, START)


async def run_example(kafka, *flags):
    arguments = (f"--kafka={kafka.address}", f"--topic-prefix={kafka.topic_prefix}", *flags)
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, ROOT / "examples" / "gpu_hours.py", *arguments, stdout=pipe, stderr=pipe
    )
    out, err = await asyncio.wait_for(process.communicate(), 120)
    return process.returncode, out.decode(), err.decode()


async def test_the_example_is_right_through_duplicates_and_gaps(kafka_settings):
    now = datetime.now(UTC)

    def tenure(key, share, began, ended=None, *, uid=None):
        def ago(hours):
            return None if hours is None else (now - timedelta(hours=hours)).isoformat()

        kind, times = (
            "stopped" if ended else "started",
            {"started_at": ago(began), "stopped_at": ago(ended)},
        )
        return Decision(kind=kind, node="a", pod=key, pod_uid=uid or key, gpu_share=share, **times)

    decisions = [
        *(tenure("twice/p", 0.25, 5), tenure("twice/p", 0.25, 5, 1)) * 2,
        tenure("twice/p", 0.25, 5),
        tenure("start-lost/p", 2, 4, 1),
        tenure("too-old/p", 8, 40, 30),
        tenure("cut/p", 1, 40, 14),
        tenure("end-lost/p", 1, 3),
        tenure("size-lost/p", None, 3, 2),
        tenure("default/web", 1, 20, uid="an earlier namesake whose end was lost"),
        tenure("default/web", 0.5, 6),
        Decision(kind="of-a-later-release"),
    ]
    agent = FakeAgent("a", [16000])
    agent.given = {"web": ("0",), "ancient": ("1",)}
    async with contextlib.aclosing(KafkaBus(kafka_settings)) as bus:
        for decision in decisions:
            await bus.publish(Topic.DECISIONS, "a", encode(decision))
        await bus.publish(Topic.POD_RESOURCES, "a", agent.pod_resources().value)
        await bus.publish(Topic.POD_RESOURCES, "gone", None)
    status, out, err = await run_example(kafka_settings)
    assert status == 0, err
    hours = {name: float(total) for name, total in map(str.split, out.splitlines()[1:])}
    assert hours == pytest.approx({"twice": 1, "start-lost": 6, "cut": 10, "default": 3}, abs=0.05)
    assert err.splitlines() == [
        "not counted: default/ancient: its start is not on record; it counts once it stops",
        "not counted: default/web: its end is not on record",
        "not counted: end-lost/p: its end is not on record",
        "not counted: size-lost/p: its size is not on record",
    ]


async def test_a_missing_topic_is_an_error_and_an_empty_one_is_not(kafka_settings):
    status, out, err = await run_example(kafka_settings)
    assert (status, out, "--topic-prefix" in err) == (1, "", True)
    await ensure_topics(kafka_settings)
    status, out, err = await run_example(kafka_settings)
    assert (status, out.split(), err) == (0, ["NAMESPACE", "GPU-HOURS"], "")
    status, out, err = await run_example(kafka_settings, "--hours=720")
    assert (status, out) == (1, "")
    assert err == "decisions are kept for 168 hours; for more, use `gpubus report`\n"
