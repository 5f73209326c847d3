"""Quotas in a replay through time: the jobs that were within their guarantee are marked."""

from collections.abc import Callable, Sequence

from consumers.placement.quota import covered
from consumers.state.ledger import Ledger
from consumers.state.quotas import Account, Quotas, less, total
from gpubus.inputs.jobs import TraceJob
from gpubus.replay.cluster import Cluster
from gpubus.replay.timeline import Checkpoints, History, Timeline
from pipeline.manifests import GpushareUnit
from pipeline.quotas import MEMORY, Amounts, QuotaKind, QuotaObject, read_quota

Manifests = Sequence[tuple[QuotaKind, QuotaObject]]


class _Marking:
    """Marks the jobs that were within their guarantee, with all that their team had submitted."""

    def __init__(self) -> None:
        self._next = 0
        self._live: dict[Account, dict[History, Amounts]] = {}

    def __call__(self, timeline: Timeline) -> bool:
        histories, cluster = timeline.histories, timeline.cluster
        while self._next < len(histories) and histories[self._next].job.submit_s <= timeline.now:
            history, self._next = histories[self._next], self._next + 1
            if team := cluster.view.quotas.teams.get(history.job.team):
                live = {h: cost for h, cost in self._live.get(team, {}).items() if not h.ended}
                pods = filter(None, map(cluster.view.pods.get, history.uids))
                cost = cluster.scheduler.evaluation.quota_cost.least(list(pods))
                history.guaranteed = covered(cost, less(team.min, total(live.values())))
                self._live[team] = live | {history: cost}
        return False


def _put(book: Quotas, manifests: Manifests, unit: GpushareUnit) -> None:
    for quota in filter(None, (read_quota(kind, item, unit) for kind, item in manifests)):
        book.put(quota.kind, quota.key, quota)


def warnings_for(manifests: Manifests, jobs: Sequence[TraceJob], unit: GpushareUnit) -> list[str]:
    """What a cluster would say in events, and the teams that nothing limits."""
    _put(book := Quotas(Ledger(), lambda name: ()), manifests, unit)
    found = [f"{a.quota.key}: {problem}" for a in book.accounts for problem in a.problems]
    if manifests and (free := sorted(t for t in {job.team for job in jobs} if not book.of(t))):
        found.append(f"{len(free)} team(s) have no quota, such as {', '.join(free[:3])}")
    return found


def counting_memory(manifests: Manifests, unit: GpushareUnit) -> str | None:
    """Names a quota to which a card's size matters."""
    quotas = filter(None, (read_quota(kind, item, unit) for kind, item in manifests))
    sized = (quota for quota in quotas if MEMORY in quota.min or MEMORY in quota.max)
    return next((f"the quota {quota.key[:200]} counts memory" for quota in sized), None)


def play_teams(
    cluster: Cluster,
    jobs: Sequence[TraceJob],
    quotas: Manifests,
    checkpoints: Checkpoints | None = None,
    advance: Callable[[], None] = lambda: None,
    unit: GpushareUnit = "GiB",
) -> list[History]:
    """Each job's `team` is its namespace."""
    _put(cluster.view.quotas, quotas, unit)
    controllers = [_Marking()] if quotas else []
    return Timeline(cluster, jobs, checkpoints=checkpoints, controllers=controllers).play(advance)
