"""The accounts, and what they and the use over time answer."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from aiohttp import web

from consumers.accounting.books import Books
from consumers.accounting.finished import finished_pods
from consumers.accounting.keeper import Keeper
from consumers.accounting.recall import recall_once
from consumers.api import idle
from consumers.api.accounts import Accountant
from consumers.api.backup import Backups
from consumers.api.throttle import in_turn
from consumers.explain.waste import Survey
from gpubus.parts.base import Core, Part
from pipeline.slices import run_sliced
from pipeline.tasks import restarting

_SURVEY_EVERY_S = 15.0
_SURVEY_S_A_POD = 0.002
"""In a large cluster the surveys come less often, and take under 1% of a core."""


def accounting(core: Core, label_keys: Sequence[str]) -> tuple[Part, Keeper]:
    books = Books(core.view, label_keys)
    keeper = Keeper(books, core.view, core.bus, partial(finished_pods, core.client))
    accountant = Accountant(core.view, core.bus, books, keeper.restored)
    backups = Backups(accountant, core.bus, books)
    core.metrics.accounts_failing.set_function(lambda: keeper.failure() is not None)
    recall = partial(recall_once, core.bus, books, core.view, keeper.restored)
    part = Part(
        reads=[
            web.get("/v1/report", in_turn(accountant.report)),
            web.get("/v1/holders", in_turn(accountant.holders)),
            web.get("/v1/idle", in_turn(partial(idle.answer, core.view))),
            web.get("/v1/accounts/export", backups.export),
        ],
        writes=[
            web.get("/v1/accounts/coverage", in_turn(backups.coverage)),
            web.post("/v1/accounts/import", in_turn(backups.store_piece)),
        ],
        loops=restarting(
            {"books": keeper.run, "recent use": recall, "waste": partial(_export_waste, core)}
        ),
        leader_loops=restarting({"accounts": keeper.lead}),
    )
    return part, keeper


async def _export_waste(core: Core) -> None:
    view = core.view
    while True:
        if view.ready and not view.use.replaying:
            survey = Survey(view)
            await run_sliced(survey.steps(time.monotonic))
            core.metrics.waste.namespaces = {each.namespace: each for each in survey.namespaces()}
        await asyncio.sleep(max(_SURVEY_EVERY_S, _SURVEY_S_A_POD * len(view.pods)))
