"""A backlog behind the gate, with the real webhook, API server and kube-scheduler."""

import os
import re
import shlex
import signal
from pathlib import Path

import pytest

from consumers.state.pods import IN_QUEUE
from pipeline.kube.objects import QUEUE_GATE
from tests.support.cluster import PODS
from tests.support.manifests import pod
from tests.support.servers import until

FLAGS = ["--bus=kafka", "--gate-over=2", "--shortlist-over=1"]
NODES = [{"name": name, "gpus": [{"model": "X", "memory_mib": 16384}]} for name in "ab"]
KUEUE = "kueue.x-k8s.io/admission"


async def gates(cluster, name):
    return [gate["name"] for gate in (await cluster.pod(name))["spec"].get("schedulingGates", ())]


async def told(cluster, name):
    async def condition():
        found = (await cluster.pod(name))["status"]["conditions"][0]
        return found["message"].startswith(IN_QUEUE) and found

    return await until(condition)


@pytest.fixture
async def full(cluster):
    """Both cards are taken, and two pods can never start, so every later pod is gated."""
    for name in "ab":
        await cluster.create(pod(name, gpu=1, on=name))
        await cluster.bound(name)
    await cluster.create(*(pod(f"stuck{n}", gpu=2) for n in range(2)))

    async def known():
        return await cluster.metric("waiting_pods") == 2

    await until(known)
    return cluster


async def test_a_gated_pod_is_told_why_and_starts_at_its_turn(stack, full, gpubus):
    await full.create(pod("first", gpu=1))
    await full.create(pod("second", gpu=1))
    assert (await told(full, "first"))["reason"] == "Unschedulable"
    await full.refused("second", "not enough unused GPUs")
    described = stack.kubectl("describe", "pod", "first")
    assert re.search(rf"^Message: +{IN_QUEUE}not enough unused GPUs$", described, re.M)
    assert "not enough unused GPUs" in gpubus("why", "second")
    assert "default/second" in gpubus("queue")

    await full.delete("b", gracePeriodSeconds=0)
    await full.bound("first")
    assert (await full.node_of("first"), await gates(full, "second")) == ("b", [QUEUE_GATE])
    assert "message" not in (await full.pod("first"))["status"]
    events = await full.items("/api/v1/namespaces/default/events")
    said = {e["message"] for e in events if e["involvedObject"]["name"] == "second"}
    # kube-scheduler has never tried it. A notice may date from the moment when the card was free.
    assert {text[: len(IN_QUEUE)] for text in said} == {IN_QUEUE}
    assert f"{IN_QUEUE}not enough unused GPUs" in said


async def test_kueues_gate_stays_and_its_pod_starts_once_kueue_has_let_it_go(full):
    await full.create(pod("held", gpu=1, spec={"schedulingGates": [{"name": KUEUE}]}))
    await full.create(pod("w", gpu=1))
    await full.delete("a", gracePeriodSeconds=0)
    await full.bound("w")
    assert await gates(full, "held") == [KUEUE, QUEUE_GATE]
    await full.api.call("PATCH", f"{PODS}/held", {"spec": {"schedulingGates": [{"name": QUEUE_GATE}]}})  # fmt: skip
    await full.delete("b", gracePeriodSeconds=0)
    await full.bound("held")


async def test_a_killed_server_strands_no_gated_pod(stack, full):
    await full.create(pod("w0", gpu=1), pod("w1", gpu=1))
    assert await gates(full, "w0") == await gates(full, "w1") == [QUEUE_GATE]
    os.kill(stack.pid("server"), signal.SIGKILL)
    for name in "ab":
        await full.delete(name, gracePeriodSeconds=0)
    for name in ("w0", "w1"):
        await full.bound(name)


async def test_the_manuals_command_removes_our_gate_alone(stack, full):
    await full.create(pod("w", gpu=1), pod("held", gpu=1, spec={"schedulingGates": [{"name": KUEUE}]}))  # fmt: skip
    page = (Path(__file__).parents[2] / "docs/queue.md").read_text()
    (line,) = re.findall(r"^kubectl get pods .*", page, re.M)
    get, patch = (shlex.split(each)[1:] for each in line.split(" | "))
    stack.kubectl(*patch, stdin=stack.kubectl(*get))
    assert [await gates(full, name) for name in ("w", "held")] == [[], [KUEUE]]
    await full.delete("a", gracePeriodSeconds=0)
    await full.bound("w")
