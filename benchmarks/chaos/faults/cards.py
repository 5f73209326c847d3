"""A card that fails under a running Job."""

import asyncio
import contextlib
import random

from benchmarks.audit import Json
from benchmarks.chaos.facts import JOB_KINDS
from benchmarks.chaos.faults.scene import Bites, Scene, once
from benchmarks.chaos.jobs import running_job
from benchmarks.chaos.member import eventually
from benchmarks.chaos.owner import Owner
from benchmarks.chaos.shapes import SPARE_POOL, kept_node
from pipeline.cordon import CLEAR_PREFIX
from pipeline.kube.client import ApiError
from pipeline.kube.nodes import annotate_node

_FALLEN_OFF_THE_BUS = 79
_NODE = kept_node(SPARE_POOL)


async def fail_card(scene: Scene, rng: random.Random) -> Bites:
    """Its node has a card to spare. It excuses no delay, so it is never in force."""
    auditor, owner = scene.auditor, Owner(scene.cluster.client)
    async with running_job(scene, owner, rng.choice(JOB_KINDS), SPARE_POOL) as job:

        def cards() -> list[str]:
            return sorted(u for name in job.pods for u in auditor.books.uses(auditor.pods[name]))

        uuid = rng.choice(cards())
        bites = {"pods on a failed card": cards().count(uuid)}
        auditor.stranded.add(job.name)
        await eventually(lambda: _fail(scene, uuid), "the card's fault to be reported")
        await once(
            lambda: job.failed or (job.runs and uuid not in cards()),
            f"{job.name} to start again on healthy cards",
        )
    await eventually(lambda: _repair(scene, uuid), "the card to return")
    return bites


async def _fail(scene: Scene, uuid: str) -> bool:
    """It is logged until it shows, as an agent that is still starting does not hear of it."""
    if (card := await _card(scene, uuid)) and not card["fault_id"]:
        fleet = next(each for each in scene.cluster.fleets if _NODE in each.nodes)
        await fleet.log_xid(_NODE, card["index"], _FALLEN_OFF_THE_BUS)
        await asyncio.sleep(1)
    return bool(card.get("fault_id"))


async def _repair(scene: Scene, uuid: str) -> bool:
    """As `gpubus uncordon --gpu` does."""
    card = await _card(scene, uuid)
    if fault := card.get("fault_id"):
        with contextlib.suppress(ApiError):
            await annotate_node(scene.cluster.client, _NODE, {CLEAR_PREFIX + uuid: fault})
    return bool(card.get("healthy"))


async def _card(scene: Scene, uuid: str) -> Json:
    """Empty while the witness does not know it."""
    cards = (card for node in await scene.cluster.witness.nodes() for card in node["gpus"])
    return next((card for card in cards if card["uuid"] == uuid), {})
