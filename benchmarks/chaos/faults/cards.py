"""A card that fails under a running Job."""

import asyncio
import contextlib
import random
from collections.abc import Callable

from benchmarks.audit import Json
from benchmarks.chaos.facts import JOB_KINDS
from benchmarks.chaos.faults.scene import Bites, Scene
from benchmarks.chaos.jobs import running_job
from benchmarks.chaos.owner import Owner
from benchmarks.chaos.shapes import SPARE_POOL, kept_node
from pipeline.cordon import CLEAR_PREFIX
from pipeline.kube.client import ApiError
from pipeline.kube.nodes import annotate_node
from pipeline.tasks import until_first

_FALLEN_OFF_THE_BUS = 79
_NODE = kept_node(SPARE_POOL)


async def fail_card(scene: Scene, rng: random.Random) -> Bites:
    """Its node has a card to spare. It excuses no delay, so it is never in force."""
    auditor, owner = scene.auditor, Owner(scene.cluster.client)
    shown: list[Json] = []

    async def hold(broken: str, done: Callable[[], object], what: str) -> None:
        await until_first(scene.until(done, what), _keep_failed(scene, broken, shown))

    async with running_job(scene, owner, rng.choice(JOB_KINDS), SPARE_POOL) as job:

        def cards() -> list[str]:
            return sorted(u for name in job.pods for u in auditor.books.uses(auditor.pods[name]))

        uuid = rng.choice(cards())
        bites = {"pods on a failed card": cards().count(uuid)}
        auditor.stranded.add(job.name)
        await hold(
            uuid,
            lambda: job.failed or (job.runs and uuid not in cards()),
            f"{job.name} to start again on healthy cards",
        )
    shown.clear()
    await hold("", lambda: shown and all(card["healthy"] for card in shown), "the card to return")
    return bites


async def _keep_failed(scene: Scene, broken: str, shown: list[Json]) -> None:
    """Only the card with this UUID, if any. `shown` gets the node's cards as the witness has them.

    An agent that is down or starting does not hear of an Xid, and a simulated one that is started
    again forgets it. So it is logged whenever it does not show.
    """
    cluster = scene.cluster
    fleet = next(each for each in cluster.fleets if _NODE in each.nodes)
    while True:
        nodes = await cluster.witness.nodes()
        shown[:] = (card for node in nodes if node["name"] == _NODE for card in node["gpus"])
        for card in shown:
            if card["uuid"] == broken and not card["fault_id"]:
                await fleet.log_xid(_NODE, card["index"], _FALLEN_OFF_THE_BUS)
            elif card["uuid"] != broken and card["fault_id"]:
                with contextlib.suppress(ApiError):  # As `gpubus uncordon --gpu` does.
                    clearance = {CLEAR_PREFIX + card["uuid"]: card["fault_id"]}
                    await annotate_node(cluster.client, _NODE, clearance)
        await asyncio.sleep(1)
