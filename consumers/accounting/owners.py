"""Whose a pod is, as its tenure says it, and what a stored tenure cost its team."""

from consumers.accounting.meters import Path
from consumers.state.ledger import Charge
from consumers.state.pods import GpuPod, job_name
from pipeline.accounts import HeldGpu, Owner, Tenure
from pipeline.teams import Payer


def owner_of(charge: Charge, pod: GpuPod | None, team: Path) -> Owner:
    return Owner(team, charge.person, job_name(pod) if pod else "", charge.payer.queue)


def stored_payer(tenure: Tenure) -> Payer:
    """It lacks the do-not-evict mark, which has no part in finding the team."""
    return Payer(tenure.pod.partition("/")[0], tenure.owner.queue if tenure.owner else "")


def team_cards(gpu: HeldGpu) -> float:
    """To a team, each device that the kubelet chose is a whole card."""
    if gpu.counts is not None:
        return gpu.counts
    return max(1, round(gpu.share)) if gpu.index is None else gpu.share
