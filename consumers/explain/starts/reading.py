"""Reads the scene from the view and the queue. It puts up with changes between its steps."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from math import ceil, inf

from consumers.explain.answers import QueueItem, Start
from consumers.explain.starts.nodes import Nodes
from consumers.explain.starts.scene import Kind, Party, Room, Scene, Seat, Task, Work
from consumers.placement.domains import needs_domain
from consumers.placement.maintenance import stay_of
from consumers.scheduler.lines import Job
from consumers.scheduler.scheduler import Scheduler
from consumers.state.cards import counted, unit_of
from consumers.state.gangs import is_expected
from consumers.state.ledger import Charge
from consumers.state.past_runs import PastRun, family, job_or_pod, run_of, serves
from consumers.state.pods import GpuPod, job_name
from consumers.state.recent import Recent
from consumers.state.refusals import Refusal
from consumers.state.teams import Account
from consumers.state.view import View
from pipeline.quotas import CARD, CARDS, DEVICES, Amounts
from pipeline.teams import Payer

_WORKS = 500
"""Of so many different jobs at most, from the head of the queue."""
_TOGETHER_S = 120
"""The members of a gang start within this time."""


def waits_for_room(item: QueueItem) -> bool:
    """In the cluster, or within its team's limit."""
    return item.state in ("waiting", "paused") or item.reason == Refusal.QUOTA


def start_of_next(view: View, job: Job, item: QueueItem) -> Start | None:
    """Of a job that has its room, or for which others are stopping."""
    if item.state not in ("placing", "preempting") or any(is_expected(p.uid) for p in job.pods):
        return None
    charges = filter(None, (view.ledger.get(pod.uid) for pod in job.pods))
    victims = (view.residents.all.get(uid) for charge in charges for uid in charge.victims)
    latest = max((pod.grace_s for pod in victims if pod), default=0)
    return Start(earliest_seconds=0, likely_seconds=latest, latest_seconds=latest, basis="turn")


class SceneReader:
    def __init__(self, view: View, scheduler: Scheduler, now: float) -> None:
        self._view, self._quotas, self._queue = view, view.quotas, scheduler.queue
        self._evaluation, self._finder = scheduler.evaluation, scheduler.ranking.finder
        self._held_from = partial(scheduler.ranking.binding, now)
        self._wall_s, self._reserve_after_s = view.wall_s(now), scheduler.ranking.reserve_after_s
        self._places: dict[str, int] = {}
        self._models: dict[str, str] = {}
        self._by_model: dict[str, frozenset[int]] = {}
        self._reaches: dict[bytes, frozenset[int]] = {}
        self._users: dict[object, tuple[int, float]] = {}
        self._limits: dict[tuple[Account, str], tuple[int, int]] = {}
        self._parties: dict[tuple[Payer, str, int], Party] = {}
        self._priorities: dict[Payer, int] = {}
        self.beyond_us: set[str] = set()
        """Jobs that need more than room, such as a rack. They only take room from the others."""

    def read(self, jobs: Sequence[Job]) -> Generator[None, None, Scene]:
        """`jobs` wait, and are in the order of the queue. It yields wherever it may be paused."""
        nodes: list[Room] = []
        members: dict[str, list[Task]] = {}
        evaluation = self._evaluation
        for name in evaluation.names(evaluation.index.occupied()):
            self._add_node(name, nodes, members)
            yield None
        for model in set(self._models.values()):
            places = (self._places[name] for name, own in self._models.items() if own == model)
            self._by_model[model] = frozenset(places)
        running, waiting, ended = list[Task](), dict[str, Task](), list[Task]()
        for pods in members.values():
            running.append(_together(pods))
            yield None
        free = Nodes(nodes)
        for task in running:
            for seat in task.seats:
                free.change(seat, -1)
            yield None
        yield from self._add_waiting(jobs, waiting, free)
        runs, since_s = self._view.past_runs.recent(self._wall_s)
        gangs: dict[object, list[Task]] = {}
        for run in runs:
            task = self._task(run, self._priorities.get(run.payer, 0), run.end_s - run.start_s)
            key = run.payer, run.job, run.start_s // _TOGETHER_S
            (gangs.setdefault(key, []) if run.gang else ended).append(task)
            yield None
        ended += map(_together, gangs.values())
        uses = [use for _, use in self._users.values()]
        limits = [left for _, left in self._limits.values()]
        known_s = self._wall_s - since_s
        return Scene(nodes, uses, limits, running, waiting, ended, known_s, self._reserve_after_s)

    def _add_node(self, name: str, nodes: list[Room], members: dict[str, list[Task]]) -> None:
        view, node, place = self._view, self._view.node(name), len(nodes)
        cards = {each.card.uuid: each.card for each in node.cards if each.in_service}
        self._places[name], shared, taken = place, set[int](), 0
        self._models[name] = node.cards[0].card.model if node.cards else ""
        spare = node.spare
        cpu, memory = spare.cpu_milli, spare.memory_mib
        for charge in view.ledger.on(name):
            if (pod := view.pods.get(charge.uid)) is None:
                continue
            whole, shares = charge.whole_cards, []
            for uuid in charge.loads.keys() & cards:
                size = {uuid: (cards[uuid].model, cards[uuid].usable_mib)}
                part = self._quotas.cost_of({uuid: charge.loads[uuid]}, 0, size)[CARDS]
                whole += part >= CARD
                shares += [(cards[uuid].index, part)] * (part < CARD)
            shared.update(card for card, _ in shares)
            taken += whole
            cpu, memory = cpu + charge.host.cpu_milli, memory + charge.host.memory_mib
            task, host = self._running(charge, pod), charge.host
            seat = Seat(place, whole, tuple(shares), host.cpu_milli, host.memory_mib, task.since_s)
            members.setdefault(pod.gang.gang if pod.gang else pod.uid, []).append(
                task._replace(seats=[seat])
            )
        # A card that an unknown pod or process has will not come free.
        idle = sum(
            c.in_service and not (c.pods or c.load.shares or c.extra_mib) for c in node.cards
        )
        nodes.append(Room(min(len(cards), idle + taken + len(shared)), cpu, memory))

    def _running(self, charge: Charge, pod: GpuPod) -> Task:
        cost = self._quotas.cost(charge)
        run = run_of(charge, pod, cost[CARDS], self._wall_s)
        self._priorities[run.payer] = min(
            pod.priority, self._priorities.get(run.payer, pod.priority)
        )
        task = self._task(run, pod.priority, _most_s(pod), cost)
        if pod.uid in self._view.stopping.stuck:
            return task._replace(kind=None, most_s=inf)
        if pod.terminating:
            return task._replace(kind=None, most_s=pod.grace_s - task.since_s)
        return task._replace(kind=None) if serves(pod.owner_name) else task

    def _task(
        self, run: PastRun, priority: int, most_s: float, cost: Amounts | None = None
    ) -> Task:
        model, devices = self._models.get(run.node, ""), max(1, run.devices)
        cost = cost or {CARDS: run.cards, unit_of(model): run.cards, DEVICES: devices}
        work = Work(
            self._party(run.payer, run.person, priority),
            1,
            devices,
            min(CARD, ceil(run.cards / devices)),
            nodes=self._by_model.get(model),
            costs=self._costs(run.payer, cost),
        )
        kind = self._kind(run.payer, run.cards, run.person, run.job)
        return Task(kind, work, run.start_s - self._wall_s, most_s, waited_s=run.waited_s)

    def _add_waiting(
        self, jobs: Sequence[Job], waiting: dict[str, Task], free: Nodes
    ) -> Iterator[None]:
        works: dict[object, Work | None] = {}
        unexplained = set[object]()
        for job in filter(None, (self._queue.jobs.get(each.name) for each in jobs)):
            if self._view.ledger.get((pod := job.pods[0]).uid):
                continue
            if job.shape not in works and len(works) < _WORKS:
                works[job.shape] = work = self._work(job)
                if work and self._lacks_more(job, work, free):
                    unexplained.add(job.shape)
            if work := works.get(job.shape):
                cards, name = work.pods * work.devices * work.part, job_name(pod)
                kind = self._kind(pod.payer, cards, pod.person, job_or_pod(name, pod.name))
                since_s = min(0, job.since_s - self._wall_s)
                waiting[job.name] = Task(
                    None if serves(pod.owner_name) else kind,
                    work,
                    since_s,
                    max(map(_most_s, job.pods)),
                )
                if job.shape in unexplained:
                    self.beyond_us.add(job.name)
            yield None

    def _lacks_more(self, job: Job, work: Work, free: Nodes) -> bool:
        """It depends on where other pods run, or it waits although the scene has room for it."""
        lines = self._queue.lines
        if lines.get(job.shape) in lines.minding or needs_domain(job.pods):
            return True
        seats = free.place(work, free.open | free.gaps.keys(), {})
        for seat in seats or ():
            free.change(seat, 1)
        return bool(seats) and not (
            self._evaluation.quota_cost.stops(job.pods) or self._held_from(job)
        )

    def _work(self, job: Job) -> Work | None:
        """A gang's members all count as its largest."""
        quota_cost = self._evaluation.quota_cost
        pod = max(job.pods, key=lambda each: quota_cost.least([each]).get(CARDS, 0))
        if pod.request is None or quota_cost.stops(job.pods) is Refusal.NOTHING_TO_BORROW:
            return None
        self._evaluation.index.catch_up()
        self._finder.catch_up(self._wall_s)
        rows = self._finder.hopeful(pod)
        if (key := rows.tobytes()) not in self._reaches:
            names = self._places.keys() & self._evaluation.names(rows)
            self._reaches[key] = frozenset(map(self._places.__getitem__, names))
        devices = max(1, pod.request.peak_count)
        return Work(
            self._party(*job.party[1:], job.priority),
            len(job.pods),
            devices,
            min(CARD, ceil(quota_cost.least([pod])[CARDS] / devices)),
            pod.host.cpu_milli,
            pod.host.memory_mib,
            self._reaches[key],
            self._costs(pod.payer, quota_cost.least(job.pods)),
        )

    def _kind(self, payer: Payer, cards: int, person: str, job: str) -> Kind:
        team = self._quotas.team(payer).quota.key
        return Kind(team, cards, person, family(job))

    def _party(self, payer: Payer, person: str, priority: int) -> Party:
        if (party := self._parties.get((payer, person, priority))) is None:
            team = self._quotas.team(payer)
            users = [self._user(each, each.recent) for each in team.path]
            users.append(self._user((team, person), team.people.get(person) or Recent()))
            owed = team.guarantee.left({})
            guarantee = owed.get(CARDS) or owed.get(DEVICES, 0) * CARD
            share = self._queue.shares.share(team) if team.quota.in_tree else 0
            party = Party(tuple(users), priority, guarantee, share)
            self._parties[payer, person, priority] = party
        return party

    def _user(self, who: object, recent: Recent) -> int:
        return self._users.setdefault(who, (len(self._users), recent.mean(self._wall_s)))[0]

    def _costs(self, payer: Payer, cost: Amounts) -> tuple[tuple[int, int], ...]:
        limits = self._limits
        return tuple(
            (limits.setdefault((account, unit), (len(limits), left))[0], amount)
            for account in self._quotas.seat(payer).limited
            for unit, left in account.allowance(account.used).items()
            if (amount := counted(cost, unit))
        )


def _most_s(pod: GpuPod) -> float:
    return inf if serves(pod.owner_name) else stay_of(pod).seconds


def _together(pods: Sequence[Task]) -> Task:
    """A gang, from its members."""
    if len(pods) == 1:
        return pods[0]
    costs: dict[int, int] = {}
    for limit, amount in (cost for pod in pods for cost in pod.work.costs):
        costs[limit] = costs.get(limit, 0) + amount
    kind, work, *_ = first = min(pods, key=lambda pod: pod.since_s)
    return Task(
        kind and kind._replace(cards=kind.cards * len(pods)),
        work._replace(pods=len(pods), costs=tuple(costs.items())),
        first.since_s,
        max(pod.since_s + pod.most_s for pod in pods) - first.since_s,
        [seat for pod in pods for seat in pod.seats],
        first.waited_s,
    )
