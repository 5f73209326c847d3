"""The view's layer that charges pods for the cards which their DRA claims have."""

from msgspec.structs import replace

from consumers.state.dra import CLAIMS
from consumers.state.gathering import Gathering
from consumers.state.joined import ViewSettings
from consumers.state.ledger import Charge, Stage
from consumers.state.pods import GpuPod
from pipeline.kube.objects import Pod
from pipeline.request import Ask, GpuRequest


class Claiming(Gathering):
    def __init__(self, settings: ViewSettings) -> None:
        super().__init__(settings)
        self._claimants: dict[str, Pod] = {}
        """Bound pods that did not come through us, whose claims may turn out to have cards."""

    def _follow_claims(self, pod: Pod, fresh: GpuPod, known: GpuPod | None) -> None:
        """Give such a pod's summary a request for what its claims have."""
        if fresh.node and pod.spec.resource_claims and not (fresh.request or fresh.problem):
            self._claimants[fresh.uid], fresh.request = pod, known.request if known else None
            if assignment := self.dra.assignment(fresh.uid, ()):
                ask = Ask(container=CLAIMS, count=len(assignment.shares()))
                fresh.request = GpuRequest((ask,), by_claim=True)

    def _charge_claims(self, node: str) -> list[Pod]:
        """Returns the pods that have only now turned out to have cards, to be folded again."""
        payers = self.dra.payers(node)
        for charge in filter(None, map(self.ledger.get, payers)):
            if charge.stage is Stage.BOOKED and charge != (new := self._with_claims(charge)):
                self._charge(new)
        return [self._claimants[u] for u in payers if u in self._claimants and u not in self.pods]

    def _with_claims(self, charge: Charge) -> Charge:
        """It keeps its last cards until it ends, though its claims may go a moment earlier."""
        if (assignment := self.dra.assignment(charge.uid, self.cards(charge.node))) is None:
            return charge
        return replace(
            charge, assignment=assignment, loads=assignment.peak_loads({}), whole_cards=0
        )
