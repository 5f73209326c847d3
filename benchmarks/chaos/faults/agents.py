"""Faults of the agents on half of the nodes."""

import random
import time
from datetime import datetime
from signal import SIGTERM, Signals

from benchmarks.chaos.cluster import Fleet
from benchmarks.chaos.faults.scene import Bites, Scene, once
from benchmarks.chaos.member import eventually

_SKEWS_S = (-8 * 3600, -1800, 1800, 8 * 3600)


async def end_agents(number: Signals, scene: Scene, rng: random.Random) -> Bites:
    """Killed agents stay down past their lease. Stopped ones return at once, as in an update."""
    fleet = await _reporting_fleet(scene, rng)
    with scene.timeline.in_force("agents"):
        status = await fleet.end(number)
        if number is not SIGTERM:
            await _until_alive(scene, fleet, 0)
        elif status:
            scene.mishaps.append(f"{fleet.name} ended with status {status} after SIGTERM")
        fleet.restart()
    return {"agents ended" if number is SIGTERM else "nodes expired": len(fleet.nodes)}


async def pause_agents(scene: Scene, rng: random.Random) -> Bites:
    fleet = await _reporting_fleet(scene, rng)
    with scene.timeline.in_force("agents"), fleet.paused():
        await _until_alive(scene, fleet, 0)
    return {"nodes expired": len(fleet.nodes)}


async def skew_clocks(scene: Scene, rng: random.Random) -> Bites:
    """The skew stays until the next one. It excuses nothing, so it is never in force."""
    fleet = await _reporting_fleet(scene, rng)
    fleet.set_skew(rng.choice([each for each in _SKEWS_S if each != fleet.skew_s]))

    def stamps() -> int:
        return sum(
            abs(datetime.fromisoformat(stamp).timestamp() - time.time() - fleet.skew_s) < 600
            for pod in scene.auditor.pods.values()
            if pod["spec"].get("nodeName") in fleet.nodes
            and (stamp := pod["status"].get("startTime"))
        )

    await once(stamps, "a pod to be stamped by the skewed clock")
    return {"skewed stamps seen": stamps()}


async def _reporting_fleet(scene: Scene, rng: random.Random) -> Fleet:
    """One that has its signal handlers, and whose nodes are alive."""
    fleet = rng.choice(scene.cluster.fleets)
    await fleet.until_ready()
    await _until_alive(scene, fleet, len(fleet.nodes))
    return fleet


async def _until_alive(scene: Scene, fleet: Fleet, count: int) -> None:
    async def reached() -> bool:
        nodes = await scene.cluster.witness.nodes()
        alive = [node["alive"] for node in nodes if node["name"] in fleet.nodes]
        return bool(alive) and sum(alive) == count

    await eventually(reached, f"{count} nodes of {fleet.name} to be alive")
