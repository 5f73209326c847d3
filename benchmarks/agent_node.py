"""What an agent for 8 cards and 100 pods costs, and how long a hand-over takes.

It runs in the sandbox of tests/kubelet: a real kubelet, API server and Kafka, a simulated driver.
"""

import argparse
import asyncio
import json
import logging
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.meters import cpu_seconds, peak_mib
from pipeline.assignment import ASSIGNMENT_ANNOTATION, Assignment, Share
from pipeline.kube.client import KubeClient
from tests.kubelet.rig import sandbox
from tests.kubelet.rig.agent import NODE, cards
from tests.kubelet.rig.node import Rig, running_rig

CARDS, PODS, SHARE_MIB = 8, 100, 2048
LIMIT_MIB, LIMIT_PERCENT = 120, 2.0
PODS_PATH = "/api/v1/namespaces/default/pods"


async def place(api: KubeClient, rig: Rig, number: int) -> float:
    """Bind one pod. Returns the seconds until the runtime was asked for its container."""
    name, card = f"p{number}", cards(CARDS)[number % CARDS]
    limits = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": SHARE_MIB}
    container = {"name": "main", "image": "none:1", "resources": {"limits": limits}}
    await api.call(
        "POST", PODS_PATH, {"metadata": {"name": name}, "spec": {"containers": [container]}}
    )
    shares: dict[str, tuple[Share, ...]] = {"main": (Share(card.uuid, card.index, SHARE_MIB, 0),)}
    annotations = {ASSIGNMENT_ANNOTATION: Assignment(version=1, containers=shares).to_json()}
    binding = {"metadata": {"name": name, "annotations": annotations}, "target": {"name": NODE}}
    started = time.monotonic()
    await api.call("POST", f"{PODS_PATH}/{name}/binding", binding)
    async with asyncio.timeout(60):
        while len(rig.runtime.created) <= number:
            await asyncio.sleep(0.002)
    assert card.uuid in rig.runtime.created[number].env["GPUBUS_SHARES"]
    return time.monotonic() - started


def spread(milliseconds: list[float]) -> dict[str, float]:
    return {
        "median": round(statistics.median(milliseconds), 1),
        "p95": round(statistics.quantiles(milliseconds, n=20)[-1], 1),
        "max": round(max(milliseconds), 1),
    }


async def measure(rig: Rig, pids: list[int], seconds: float) -> bool:
    variant = f"processes={','.join(map(str, pids))}"
    agent = await rig.start_agent(CARDS, "--log-level=debug", variant=variant)
    async with rig.api() as api:
        waits = [1000 * await place(api, rig, number) for number in range(PODS)]
    steps = re.findall(r"(Allocate|PreStartContainer) took ([\d.]+) ms", agent.log.read_text())
    await asyncio.sleep(5)
    before = cpu_seconds(agent.pid)
    await asyncio.sleep(seconds)
    percent, mib = 100 * (cpu_seconds(agent.pid) - before) / seconds, peak_mib(agent.pid)
    if "no heartbeat" in agent.log.read_text().rpartition("PreStartContainer took")[2]:
        sys.exit("the agent stopped reporting while it was measured; run the benchmark again")
    report = {
        "peak_mib": mib,
        "cpu_percent_of_a_core": round(percent, 2),
        "allocate_ms": spread([float(ms) for step, ms in steps if step == "Allocate"]),
        "prestart_ms": spread([float(ms) for step, ms in steps if step != "Allocate"]),
        "binding_to_runtime_ms": spread(waits),
    }
    print(json.dumps(report, indent=2))
    return mib < LIMIT_MIB and percent < LIMIT_PERCENT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long to measure CPU")
    seconds = parser.parse_args().seconds
    if not sandbox.inside():
        command = [sys.executable, "-m", "benchmarks.agent_node", *sys.argv[1:]]
        sys.exit(sandbox.start(command).wait(seconds + 900))
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    # Real processes, so that attribution reads a real /proc. They end with the sandbox.
    pids = [subprocess.Popen(["sleep", "inf"]).pid for _ in range(PODS)]
    with running_rig(Path(tempfile.mkdtemp())) as rig:
        if not asyncio.run(measure(rig, pids, seconds)):
            sys.exit(f"the agent is over its budget of {LIMIT_MIB} MiB or {LIMIT_PERCENT:g}%")


if __name__ == "__main__":
    main()
