"""Binding to CreateContainer by ticket, as a ratio to the last release's in the same run.

It runs in the sandbox of tests/kubelet, with a real kubelet and API server. The runtime is a fake
that takes no time, so nothing hides the hand-over's own. Both agents read the node's files, and
give their cards through the same CDI spec. They take turns, each filling an empty node.
"""

import argparse
import asyncio
import json
import logging
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.agent_node import CARDS, PODS, PODS_PATH, place, spread
from benchmarks.meters import peak_mib
from tests.kubelet.rig import cdi, sandbox
from tests.kubelet.rig.images import RELEASED
from tests.kubelet.rig.node import Rig, running_rig

LIMIT_RATIO, LIMIT_MIB = 1.5, 160


def node_flags(root: Path) -> list[str]:
    """Lays out a node's files, with the sandbox's own /run."""
    for folder in ("dev", "run", "var"):
        (root / folder).mkdir(parents=True)
    for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{minor}" for minor in range(CARDS))):
        (root / "dev" / name).touch()
    (root / "var/run").symlink_to("/run")
    sandbox.mount("--rbind", "/run", root / "run")
    return [f"--host-root={root}", "--runtime-socket=/run/cri.sock", f"--cdi-kind={cdi.KIND}"]


async def turn(rig: Rig, flags: list[str], source: Path | None) -> tuple[list[float], list[int]]:
    """Each pod's milliseconds, and the peak MiB of the agent and of any holder."""
    await rig.start_agent(CARDS, *flags, source=source)
    rig.runtime.created.clear()
    async with rig.api() as api:
        waits = [1000 * await place(api, rig, number) for number in range(PODS)]
        peaks = [peak_mib(child.pid) for child in (rig.agent, rig.holder) if child]
        await api.call("DELETE", PODS_PATH, {"gracePeriodSeconds": 1}, timeout_s=120)
        async with asyncio.timeout(300):
            while json.loads(await api.call("GET", PODS_PATH))["items"]:
                await asyncio.sleep(0.5)
    return waits, peaks


async def measure(rig: Rig, rounds: int) -> bool:
    flags, released, tickets, peaks = node_flags(rig.folder / "node"), [], [], []
    for _ in range(rounds):
        released += (await turn(rig, flags, RELEASED))[0]
        waits, peak = await turn(rig, [*flags, "--holder"], None)
        tickets += waits
        peaks.append(peak)
    ratio = statistics.median(tickets) / statistics.median(released)
    agent, holder = max(peaks, key=sum)
    report = {
        "released_ms": spread(released),
        "tickets_ms": spread(tickets),
        "ratio_of_medians": round(ratio, 2),
        "peak_mib": {"agent": agent, "holder": holder, "both": agent + holder},
    }
    print(json.dumps(report, indent=2))
    return ratio <= LIMIT_RATIO and agent + holder < LIMIT_MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help=f"turns of {PODS} pods for each")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds: give 1 or more")
    if not RELEASED.is_dir():
        sys.exit("the last release's source is missing; run `make bench-handover`")
    if not sandbox.inside():
        command = [sys.executable, "-m", "benchmarks.handover", *sys.argv[1:]]
        sys.exit(sandbox.start(command).wait(900 * rounds))
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    with running_rig(Path(tempfile.mkdtemp())) as rig:
        if not asyncio.run(measure(rig, rounds)):
            sys.exit(f"tickets are over their budget of {LIMIT_RATIO} times or {LIMIT_MIB} MiB")


if __name__ == "__main__":
    main()
