"""Quotas in a replay through time: the jobs that were within their guarantee are marked."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from consumers.placement.quota import covered
from consumers.state.cards import total
from consumers.state.pods import GpuPod
from consumers.state.teams import Account
from gpubus.inputs.jobs import TraceJob
from gpubus.replay.cluster import Cluster
from gpubus.replay.timeline import Checkpoints, History, Timeline
from pipeline.manifests import GpushareUnit
from pipeline.quotas import (
    CARDS,
    MEMORY,
    NAMESPACE,
    TEAM,
    TREE_KINDS,
    Amounts,
    QuotaKind,
    QuotaObject,
    Window,
    read_quota,
)
from pipeline.teams import Payer

Manifests = Sequence[tuple[QuotaKind, QuotaObject]]


class _Marking:
    """Marks the jobs that were within their guarantee, with all that their team had submitted."""

    def __init__(self, cluster: Cluster) -> None:
        self._view, self._cost = cluster.view, cluster.scheduler.evaluation.quota_cost
        self._next = 0
        self._live: dict[object, dict[History, Amounts]] = {}

    def __call__(self, timeline: Timeline) -> bool:
        histories = timeline.histories
        while self._next < len(histories) and histories[self._next].job.submit_s <= timeline.now:
            history, self._next = histories[self._next], self._next + 1
            if pods := list(filter(None, map(self._view.pods.get, history.uids))):
                self._mark(history, pods)
        return False

    def _mark(self, history: History, pods: Sequence[GpuPod]) -> None:
        team = self._view.quotas.team(pods[0].payer)
        if not (team.guarantee or any(each.quota.windows for each in team.path)):
            return
        # Accounts are made anew when a window opens.
        key = team.quota.kind, team.quota.key
        live = {h: cost for h, cost in self._live.get(key, {}).items() if not h.ended}
        if team.quota.in_tree and len(self._view.quotas.models) > 1:
            used = total(self._charged(each) or cost for each, cost in live.items())
            cost = self._on_best_models(pods, team, used)
        else:
            used, cost = total(live.values()), self._cost.least(pods)
        history.guaranteed = covered(cost, team.guarantee.left(used))
        self._live[key] = live | {history: cost}

    def _charged(self, history: History) -> Amounts:
        """What it costs on the models that it was given. It is empty while the job waits."""
        if not (pod := self._view.pods.get(history.uids[0])) or not pod.node:
            return {}
        costs = self._view.quotas.costs.get(pod.payer, {})
        return total(costs.get(uid, {}) for uid in history.uids)

    def _on_best_models(self, pods: Sequence[GpuPod], team: Account, used: Amounts) -> Amounts:
        """Each pod takes the model of whose guarantee the most is left."""
        cost: Amounts = {}
        cards, units = self._cost.least(pods[:1])[CARDS], sorted(self._cost.scope(pods))
        for _ in pods:
            left = team.guarantee.left(total([used, cost]))
            best = max(units, key=left.__getitem__, default=CARDS)
            cost = total([cost, {CARDS: cards, best: cards}])
        return cost


def install(cluster: Cluster, manifests: Manifests, start_s: float = 0) -> None:
    """A `Team` is also given the namespace of its own name, unless another lists that.

    `start_s` is the date of the trace's second 0, by which windows are moved.
    """
    for kind, item in manifests:
        cluster.view.quota_seen(kind, item)
    book = cluster.view.quotas
    teams = [quota for quota in book.objects.values() if quota.kind == TEAM]
    listed = {name for team in teams for name in team.namespaces}
    for team in teams:
        names = team.namespaces if team.name in listed else (*team.namespaces, team.name)
        windows = tuple(Window(w.since - start_s, w.until - start_s, w.min) for w in team.windows)
        book.put(TEAM, team.key, replace(team, namespaces=names, windows=windows))


def warnings_for(
    cluster: Cluster, manifests: Manifests, jobs: Sequence[TraceJob], start_s: float = 0
) -> list[str]:
    """What this new cluster would say in events, and the teams that nothing limits."""
    install(cluster, manifests, start_s)
    book = cluster.view.quotas
    found = [f"{a.quota.key}: {problem}" for a in book.accounts for problem in book.problems(a)]
    seats = {team: book.seat(Payer(team, team)) for team in {job.team for job in jobs}}
    free = sorted(t for t, s in seats.items() if s.team.quota.kind == NAMESPACE and not s.limited)
    if free:
        found.append(f"{len(free)} team(s) have no quota, such as {', '.join(free[:3])}")
    first_s, last_s = jobs[0].submit_s, max(job.submit_s + job.duration_s for job in jobs)
    for quota in book.objects.values():
        if quota.windows and not any(
            w.since <= last_s and first_s < w.until for w in quota.windows
        ):
            found.append(
                f"{quota.key}: none of its windows falls within the jobs' times; "
                "give the date of their second 0 with --start"
            )
    return found


def counting_memory(manifests: Manifests, unit: GpushareUnit) -> str | None:
    """Names a quota to which a card's size matters."""
    quotas = (read_quota(kind, item, unit) for kind, item in manifests if kind not in TREE_KINDS)
    sized = (quota for quota in quotas if quota and (MEMORY in quota.min or MEMORY in quota.max))
    return next((f"the quota {quota.key[:200]} counts memory" for quota in sized), None)


def play_teams(
    cluster: Cluster,
    jobs: Sequence[TraceJob],
    quotas: Manifests,
    checkpoints: Checkpoints | None = None,
    advance: Callable[[], None] = lambda: None,
    start_s: float = 0,
) -> list[History]:
    """Each job's `team` is its namespace, or the name of its `Team` or `Queue`."""
    install(cluster, quotas, start_s)
    controllers = [_Marking(cluster)] if quotas else []
    return Timeline(cluster, jobs, checkpoints=checkpoints, controllers=controllers).play(advance)
