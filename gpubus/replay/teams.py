"""Quotas in a replay through time: the jobs that were within their guarantee are marked."""

from collections.abc import Callable, Sequence

from consumers.placement.quota import covered
from consumers.state.cards import total
from consumers.state.joined import ViewSettings
from consumers.state.teams import Account
from consumers.state.view import View
from gpubus.inputs.jobs import TraceJob
from gpubus.replay.cluster import Cluster
from gpubus.replay.timeline import Checkpoints, History, Timeline
from pipeline.manifests import GpushareUnit
from pipeline.quotas import MEMORY, NAMESPACE, Amounts, QuotaKind, QuotaObject, read_quota
from pipeline.teams import Payer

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
            pods = list(filter(None, map(cluster.view.pods.get, history.uids)))
            if pods and (team := cluster.view.quotas.team(pods[0].payer)).guarantee:
                live = {h: cost for h, cost in self._live.get(team, {}).items() if not h.ended}
                cost = cluster.scheduler.evaluation.quota_cost.least(pods)
                history.guaranteed = covered(cost, team.guarantee.left(total(live.values())))
                self._live[team] = live | {history: cost}
        return False


def warnings_for(manifests: Manifests, jobs: Sequence[TraceJob], unit: GpushareUnit) -> list[str]:
    """What a cluster would say in events, and the teams that nothing limits."""
    view = View(ViewSettings(gpushare_unit=unit))
    for kind, item in manifests:
        view.quota_seen(kind, item)
    book = view.quotas
    found = [f"{a.quota.key}: {problem}" for a in book.accounts for problem in a.problems]
    seats = {team: book.seat(Payer(team)) for team in {job.team for job in jobs}}
    free = sorted(t for t, s in seats.items() if s.team.quota.kind == NAMESPACE and not s.limited)
    if manifests and free:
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
) -> list[History]:
    """Each job's `team` is its namespace."""
    for kind, item in quotas:
        cluster.view.quota_seen(kind, item)
    controllers = [_Marking()] if quotas else []
    return Timeline(cluster, jobs, checkpoints=checkpoints, controllers=controllers).play(advance)
