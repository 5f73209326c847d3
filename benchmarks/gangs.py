"""How soon gangs of one-card pods are bound that come together, through the webhook."""

import argparse
import json
import time
from pathlib import Path

import uvloop

from benchmarks import rig
from benchmarks.arms import compared, medians, parse, scheduling, serving, tell
from benchmarks.audit import Json
from benchmarks.beacons import CARDS
from benchmarks.meters import Meter, quiet
from benchmarks.progress import PODS, watched


async def run_arm(
    arm: str, python: Path, kafka: str, nodes: int, gangs: int, size: int, tries: int
) -> Json:
    runs = []
    async with (
        rig.cluster(nodes) as cluster,
        serving(cluster, python, kafka, nodes) as server,
        watched(cluster.client) as progress,
        scheduling(cluster, server.config, server.child) as children,
    ):
        for turn in range(tries):
            pods = [pod for number in range(gangs) for pod in rig.gang(f"g{turn}-{number}", size)]
            meter = Meter(children)
            uids = await cluster.create(PODS, pods)
            created = time.monotonic()
            binds = await progress.binds(uids.values())
            run = {
                "last_created_to_last_bound_s": binds[-1] - created,
                "first_created_to_last_bound_s": binds[-1] - meter.started,
                "first_created_to_first_bound_s": binds[0] - meter.started,
                "cpu_ms_per_pod": meter.ms(per=len(pods)),
            }
            runs.append(tell(arm, run))
            await cluster.client.call("DELETE", PODS, rig.AT_ONCE, timeout_s=120)
            await quiet(children)
    return medians(runs)


async def measure(arms: dict[str, Path], nodes: int, gangs: int, size: int, tries: int) -> Json:
    async with rig.bus(nodes) as kafka:
        shape = kafka, nodes, gangs, size, tries
        return compared({arm: await run_arm(arm, python, *shape) for arm, python in arms.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--gangs", type=int, default=20)
    parser.add_argument("--size", type=int, default=16)
    parser.add_argument("--tries", type=int, default=3, help="figures are their medians")
    if (args := parse(parser)).gangs * args.size > args.nodes * CARDS:
        parser.error(f"the gangs do not fit on nodes of {CARDS} cards; give more --nodes")
    print(json.dumps(uvloop.run(measure(**vars(args))), indent=2))
