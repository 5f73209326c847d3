"""Gives the queue back the recent use and the runs of pods that ended before this server began."""

import asyncio
import math

from cachetools import LRUCache

from consumers.accounting.books import Books
from consumers.accounting.owners import stored_payer, team_cards
from consumers.accounting.reading import Reading, read_accounts
from consumers.state.past_runs import RUNS_KEPT, PastRun, job_or_pod
from consumers.state.recent import HALF_LIFE_S, RECALLED_S
from consumers.state.view import View
from pipeline.accounts import Owner, Tenure
from pipeline.bus.base import Bus
from pipeline.errors import GpubusError
from pipeline.quotas import CARD
from pipeline.slices import sliced
from pipeline.tasks import Outage
from pipeline.teams import Payer

_PEOPLE_KEPT = 100_000
_RETRY_S = 30.0


async def recall_once(bus: Bus, books: Books, view: View, restored: asyncio.Event) -> None:
    """It waits for the accounts, so that it has the ends that they find among finished pods."""
    await restored.wait()
    outage = Outage(__name__, "reading the teams' recent use")
    while books.counted is not None:
        try:
            await recall(bus, books, view)
            outage.over()
        except GpubusError as error:
            outage.failed(str(error))
            await asyncio.sleep(_RETRY_S)
    await asyncio.Future()


async def recall(bus: Bus, books: Books, view: View) -> None:
    """It adds nothing until it has read all, so a read that fails can be repeated."""
    until, counted = books.opened_at, books.counted
    assert until is not None
    assert counted is not None
    means: dict[tuple[Payer, str], float] = {}
    runs: LRUCache[str, Tenure] = LRUCache(RUNS_KEPT)

    def weight(since: float, held_s: float) -> float:
        """What a card that was held then adds to the mean. Negative seconds take it back."""
        part: float = 0.5 ** ((until - since) / HALF_LIFE_S) * (
            2 ** (abs(held_s) / HALF_LIFE_S) - 1
        )
        return part if held_s > 0 else -part

    def note(tenure: Tenure, held_s: float, *rest: float) -> None:
        key = stored_payer(tenure), tenure.owner.user if tenure.owner else ""
        if tenure.uid in counted:
            return
        if tenure.start < until:
            runs[tenure.uid] = tenure
        if key in means or len(means) < _PEOPLE_KEPT:
            cards = sum(map(team_cards, tenure.gpus))
            means[key] = means.get(key, 0.0) + cards * weight(rest[-1], held_s)

    def begin() -> Reading:
        means.clear()
        runs.clear()
        return Reading(until - RECALLED_S, until, note, owners=True)

    await read_accounts(bus, books.clock(), books, begin)
    books.counted = None
    # All of someone's pods are given as one last second that weighs the same.
    async for (payer, person), mean in sliced(means.items()):
        view.quotas.recall(payer, person, mean / weight(until - 1, 1), until - 1, until)
    view.past_runs.recall([_run(tenure) async for tenure in sliced(runs.values())])


def _run(tenure: Tenure) -> PastRun:
    owner, shares = tenure.owner or Owner(), [*map(team_cards, tenure.gpus)]
    job = job_or_pod(owner.job, tenure.pod.partition("/")[2])
    size = sum(map(math.ceil, shares)), round(sum(shares) * CARD)
    whose = stored_payer(tenure), owner.user
    return PastRun(*whose, job, tenure.node, *size, tenure.start, tenure.until, tenure.waited_s)
