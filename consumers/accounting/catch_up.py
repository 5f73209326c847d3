"""The guaranteed time of pods that already ran when this server began.

Their stored totals may be an hour old. Every start and end since then is stored too, so playing
those again brings the totals up to date.
"""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

from cachetools import FIFOCache

from consumers.accounting.meters import Meters
from consumers.accounting.owners import stored_payer, team_cards
from consumers.state.cards import total
from consumers.state.view import View
from pipeline.accounts import Tenure
from pipeline.assignment import Load
from pipeline.quotas import Amounts
from pipeline.request import ALL
from pipeline.slices import sliced, sliced_in_order
from pipeline.teams import Payer

_GONE_KEPT = 50_000
_USUAL_MIB = 16_000
"""For a card that has left the cluster. Only an elastic quota counts by it."""


class _Step(IntEnum):
    START = 0
    STORED = 1
    END = 2


class _Life(NamedTuple):
    payer: Payer
    cost: Amounts
    start: float


class CatchUp:
    def __init__(self, view: View, until: float) -> None:
        self._view = view
        self.until = until
        """From then on the server counts by itself."""
        self.running: dict[str, Tenure] = {}
        """The last that was stored before then, of each pod that still runs."""
        self._gone: FIFOCache[str, Tenure] = FIFOCache(_GONE_KEPT)

    def note(self, tenure: Tenure, *, runs: bool) -> None:
        if (tenure.until <= self.until) if runs else self._view.quotas.forest.guarantees:
            kept = self.running if runs else self._gone
            known = kept.get(tenure.uid, tenure)
            if (known.ended, known.until) <= (tenure.ended, tenure.until):
                kept[tenure.uid] = tenure

    async def totals(
        self, starts: Mapping[str, float], closed_at: float, stored_until: float
    ) -> dict[str, float]:
        """The guaranteed seconds of these running pods, by UID, at `until`.

        A pod of the last closing whose end is not stored ran until the records end.
        """
        quotas, lives, steps = self._view.quotas, dict[str, _Life](), []
        async for uid, start in sliced(starts.items()):
            if charge := self._view.ledger.get(uid):
                lives[uid] = _Life(charge.payer, quotas.cost(charge), start)
                steps.append((start, _Step.START, uid))
                if stored := self.running.get(uid):
                    steps.append((max(start, stored.until), _Step.STORED, uid))
        async for uid, tenure in sliced(self._gone.items()):
            end = tenure.until if tenure.ended or tenure.until < closed_at else stored_until
            if tenure.gpus and tenure.start < min(end, self.until) and uid not in lives:
                lives[uid] = _Life(stored_payer(tenure), total(self._costs(tenure)), tenure.start)
                steps += (tenure.start, _Step.START, uid), (min(end, self.until), _Step.END, uid)
        meters = Meters(quotas)
        async for at, step, uid in sliced_in_order(steps):
            if step is _Step.START:
                meters.put(uid, lives[uid].payer, lives[uid].cost, at, at)
            elif step is _Step.STORED:
                meters.pods[uid].set(self.running[uid].guaranteed_s, at)
            else:
                meters.remove(uid, at)
        return {uid: pod.seconds(self.until) async for uid, pod in sliced(meters.pods.items())}

    def _costs(self, tenure: Tenure) -> Iterator[Amounts]:
        """As far as its parts of cards tell."""
        sizes = {card.model: card.usable_mib for card in self._view.cards(tenure.node)}
        for gpu in tenure.gpus:
            mib, cards = sizes.get(gpu.model) or _USUAL_MIB, team_cards(gpu)
            part = min(gpu.share or cards, cards)
            load = Load(round(part * mib), round(cards * ALL) if cards > part else 0, shares=1)
            loads = {"": load} if cards < 1 else {}
            yield self._view.quotas.cost_of(loads, int(cards), {"": (gpu.model, mib)})
