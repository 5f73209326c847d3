"""What each quota still allows."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from consumers.state.cards import counted, exceeds, less, tightest, total
from consumers.state.ledger import Charge, Reason
from consumers.state.refusals import Refusal
from consumers.state.spending import Priced, Spending, in_pool
from consumers.state.teams import Account, Seat
from pipeline.quotas import CARDS, Amounts
from pipeline.teams import Payer


class Room(NamedTuple):
    """What a payer may still be charged. A unit that is absent has no limit."""

    own: Amounts
    pool: Amounts
    """Of the sum of the elastic quotas' guarantees."""

    def refusal(self, cost: Amounts) -> Refusal | None:
        if exceeds(cost, self.own):
            return Refusal.QUOTA
        return Refusal.NOTHING_TO_BORROW if exceeds(cost, self.pool) else None

    def less(self, cost: Amounts) -> "Room":
        return Room(less(self.own, cost), less(self.pool, cost))

    def plus(self, cost: Amounts) -> "Room":
        return self.less({unit: -amount for unit, amount in cost.items()})

    def within(self, other: "Room") -> "Room":
        return Room(tightest(self.own, other.own), tightest(self.pool, other.pool))


class Quotas(Spending):
    def limits(self, payer: Payer) -> bool:
        """Whether anything could stop its pods."""
        seat = self.seat(payer)
        return bool(seat.limited or self._pooled(seat.team))

    def least_left(self, payer: Payer) -> Iterator[tuple[str, int]]:
        """Units and amounts such that any `room` has at least the lowest of each. It is cheap."""
        seat = self.seat(payer)
        for account in seat.limited:
            if account.capped_at_guarantee or account in self.spoken_for:
                yield CARDS, 0
            for unit, most in account.max.items():
                yield unit, most - counted(account.used, unit)
        if self._pooled(seat.team):
            pool, spoken_for = self.forest.pool, self.spoken_for.get(None, {})
            yield from ((unit, pool[unit] - spoken_for.get(unit, 0)) for unit in seat.team.min)

    def protected(self, payer: Payer, unmarked: Iterable[Charge] = ()) -> bool:
        """A do-not-evict mark holds unless the team's marked pods are beyond its guarantee.

        The `unmarked` members of a marked pod's gang count too, since it would shelter them.
        """
        seat = self.seat(payer)
        if not (seat.marked and seat.kept):
            return seat.marked
        used = total([seat.kept.used, *(cost for _, cost in self.priced(unmarked).values())])
        return not seat.kept.guarantee.borrowed(used)

    def room(self, pods: Sequence[tuple[Payer, str]], gone: Iterable[Charge] = ()) -> Room | None:
        """For these pods together, once their charges and these others have ended.

        None is no limit.
        """
        payers = [payer for payer in dict(pods) if self.limits(payer)] if self.objects else []
        if not payers:
            return None
        cases = [ended := self.own(pods) | self.priced(gone)]
        if claims := [self._ledger.tentative[u] for u in self._ledger.claims if u not in ended]:
            # A claim is charged on top of its victims, but the two never run together.
            victims = filter(None, map(self._ledger.get, {u for c in claims for u in c.victims}))
            cases = [ended | self.priced(each) for each in (claims, victims)]
        # Pods that have been given their turn are not sent back for an owner who came later.
        spoken_for = {} if all(self._has_turn(uid) for _, uid in pods) else self.spoken_for
        room, *others = (
            self._room_without(self.seat(payer), case.values(), spoken_for)
            for payer in payers
            for case in cases
        )
        for other in others:
            room = room.within(other)
        return room

    def _has_turn(self, uid: str) -> bool:
        reservation = self._ledger.reservations.get(uid)
        return reservation is not None and reservation.reason is Reason.TURN

    def _room_without(
        self, seat: Seat, gone: Collection[Priced], spoken_for: Mapping[Account | None, Amounts]
    ) -> Room:
        team, own = seat.team, dict[str, int]()

        def unspoken(left: dict[str, int], of: Account | None) -> dict[str, int]:
            if not spoken_for.get(of):
                return left
            owed, lent = (
                team.guarantee.left(self.used_without(team, gone)),
                less(left, spoken_for[of]),
            )
            return {
                unit: max(lent[unit], min(amount, max(owed.get(u, 0) for u in unit.split("|"))))
                for unit, amount in left.items()
            }

        for account in seat.limited:
            left = unspoken(account.allowance(self.used_without(account, gone)), account)
            own = tightest(own, left) if own else left
        if not self._pooled(team):
            return Room(own, {})
        pool = {unit: self.forest.pool[unit] for unit in team.min}
        for payer, cost in gone:
            for account in self.seat(payer).accounts:
                for unit in pool.keys() & account.min.keys() if in_pool(account) else ():
                    pool[unit] += cost.get(unit, 0)
        return Room(own, unspoken(pool, None))

    def _pooled(self, team: Account) -> bool:
        return bool(team.quota.elastic and team.min and not self.lend_unguaranteed)
