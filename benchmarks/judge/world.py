"""The cluster as the record shows it at one moment: who runs, who stops and which jobs wait."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks.judge.case import MODELS, Case, Json
from benchmarks.judge.fit import Placed, Site
from benchmarks.judge.pods import Pod, Term, read_pod
from benchmarks.judge.quotas import Quotas, Use
from benchmarks.judge.record import Applied, Bound, Deleted, Event, Evicted, Gone

LONGEST_GRACE_S, STUCK_AFTER_S = 300, 30
AGED_S, OVERDUE_S, REPLACEMENT_S = 600, 12 * 3600, 1800
HALF_LIFE_S = 24 * 3600


@dataclass(frozen=True)
class Job:
    """A lone pod, or the members that a gang needs to reach its size."""

    name: str
    pods: tuple[Pod, ...]
    since: float
    priority: int

    @property
    def gang(self) -> str:
        return self.name if self.name == self.pods[0].gang else ""

    @property
    def cards(self) -> int:
        return sum(pod.ask.cards for pod in self.pods)

    @property
    def whole(self) -> bool:
        return all(pod.ask.whole for pod in self.pods)

    @property
    def shape(self) -> list[str]:
        return sorted(pod.shape for pod in self.pods)


class Budget(NamedTuple):
    name: str
    covers: Term
    available: int
    always_allows_unready: bool


def read_budget(manifest: Json) -> Budget:
    metadata, spec = manifest["metadata"], manifest["spec"]
    covers = Term(metadata["namespace"], spec["selector"]["matchLabels"])
    lenient = spec.get("unhealthyPodEvictionPolicy") == "AlwaysAllow"
    return Budget(metadata["name"], covers, spec["minAvailable"], lenient)


def cards_of(placed: Iterable[Placed]) -> Counter[str]:
    """By namespace, and by person. A share counts as a whole card."""
    return Counter(n for e in placed for _ in e.shares for n in (e.pod.namespace, e.pod.person))


class World:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.site = Site(case)
        self.quotas = Quotas(case)
        self.budgets = [read_budget(each) for each in case.of_kind("PodDisruptionBudget")]
        self.now = 0.0
        self.pods: dict[str, Pod] = {}
        self.placed: dict[str, Placed] = {}
        self.since: dict[str, float] = {}
        """When each pod's wait began, or that of the evicted pod whose place it has."""
        self.queued: dict[str, float] = {}
        """When its own began."""
        self.vacated: dict[str, Pod] = {}
        """The evicted pods whose places in the queue no replacement has taken yet."""
        self.began: dict[str, float] = {}
        """When each pod was bound."""
        self.recent: dict[str, float] = {}
        """By namespace and by person, the mean of the cards held, in which the past fades."""
        self.ended: dict[str, tuple[Pod, float]] = {}
        """The pods that ran and were told to stop, and when."""
        self.last_end = -1.0
        """When a pod last ended, left or was told to stop."""
        self.awaiting: dict[str, frozenset[str]] = {}
        """The jobs that may have claimed the room of stopping pods before this round, each with
        the pods that there were by then."""

    def copy(self) -> "World":
        twin = copy.copy(self)
        twin.pods, twin.placed = dict(self.pods), dict(self.placed)
        twin.since, twin.ended = dict(self.since), dict(self.ended)
        twin.began, twin.queued = dict(self.began), dict(self.queued)
        twin.vacated = dict(self.vacated)
        return twin

    def advance(self, at: float) -> None:
        if at > self.now:
            fade, held = 0.5 ** ((at - self.now) / HALF_LIFE_S), cards_of(self.present())
            self.recent = {
                name: self.recent.get(name, 0) * fade + held[name] * (1 - fade)
                for name in {*held, *self.recent}
            }
        self.now = at

    def fold(self, at: float, event: Event) -> None:
        self.advance(at)
        if isinstance(event, Evicted | Deleted | Gone):
            self.last_end = at
        match event:
            case Applied(manifest):
                pod = read_pod(manifest)
                if pod.key not in self.pods:
                    self._take_a_place(pod)
                self.pods[pod.key] = pod
                if not pod.gated:
                    self.since.setdefault(pod.key, at)
                    self.queued.setdefault(pod.key, at)
                if pod.phase == "Succeeded":
                    self.placed.pop(pod.key, None)
                    self.last_end = at
                elif pod.key in self.placed:
                    self.placed[pod.key] = self.placed[pod.key]._replace(pod=pod)
            case Bound(key, node, shares):
                self.placed[key] = Placed(self.pods[key], node, shares)
                self.began[key] = at
            case Evicted(key) | Deleted(key) if key in self.placed:
                if not self.placed[key].stopping:
                    self.placed[key] = self.placed[key]._replace(stopping_since=at)
                    self.ended[key] = self.pods[key], at
                    if isinstance(event, Evicted) and self.pods[key].owner:
                        self.vacated[key] = self.pods[key]
            case Gone(key):
                self.pods.pop(key, None)
                self.placed.pop(key, None)

    def _take_a_place(self, pod: Pod) -> None:
        alike = [
            k for k, old in self.vacated.items() if (old.owner, old.ask) == (pod.owner, pod.ask)
        ]
        if key := min(alike, key=self.since.__getitem__, default=None):
            del self.vacated[key]
            self.since[pod.key] = self.since[key]

    def stuck_at(self, each: Placed) -> float:
        assert each.stopping_since is not None
        return each.stopping_since + min(each.pod.grace, LONGEST_GRACE_S) + STUCK_AFTER_S

    def uncounted_at(self, each: Placed) -> float:
        """From then on, a pod that has not stopped no longer counts for its team."""
        assert each.stopping_since is not None
        return each.stopping_since + each.pod.grace + STUCK_AFTER_S

    def model_of(self, pod: Pod) -> str:
        """Of a bound pod's cards."""
        return MODELS[self.site.nodes[self.placed[pod.key].node].model] * bool(pod.ask.cards)

    def use(self, placed: Iterable[Placed], job: Job | None = None) -> Use:
        quotas = self.quotas
        used = quotas.use(job.pods if job else ())
        for each in placed:
            if not each.stopping or self.now < self.uncounted_at(each):
                model = MODELS[self.site.nodes[each.node].model]
                used[quotas.charge(each.pod, model)] += quotas.cost(each.pod)
        return used

    def variants(self, job: Job) -> list[Job]:
        """The job on each model that it accepts, where teams tell models apart."""
        if not self.quotas.teams or self.quotas.charge(job.pods[0]).model:
            return [job]
        return [
            replace(job, pods=tuple(replace(p, ask=p.ask._replace(model=model)) for p in job.pods))
            for model in self.quotas.models
        ]

    def allows(self, job: Job, placed: list[Placed]) -> bool:
        """Its limits leave it a model."""
        return any(self.quotas.allows(v.pods[0], self.use(placed, v)) for v in self.variants(job))

    def admits(self, job: Job, placed: list[Placed], held: list[Placed], kept: Use) -> bool:
        """It can start beside these pods, the room that is `held` and the quota that is `kept`."""
        return any(
            self.quotas.allows(variant.pods[0], self.use(placed, variant) + kept)
            and self.site.fits(variant.pods, placed + held)
            for variant in self.variants(job)
        )

    def shields(self, pod: Pod, job: Job, at: float) -> str:
        return self.quotas.shields(pod, at - self.began[pod.key], self.quotas.seat(job.pods[0]))

    def shares(self, model: str) -> list[Counter[str]]:
        """One division for each reading of what a team asks for, or none if that is unclear."""
        if any(len(pod.selector) > 1 for pod in self.pods.values()):
            return []  # Idle cards that no waiting job may use are in no share.
        fitting = [job for job in self.jobs() if self.site.fits(job.pods, [])]
        able = [job for job in fitting if self.allows(job, [])]
        asking = [[pod for job in jobs for pod in job.pods] for jobs in (fitting, able)]
        demands = [
            self.use(placed) + self.quotas.use(waiting)
            for placed in (self.running(), self.present())
            for waiting in (*asking, self.waiting())
        ]
        readings = [self.quotas.shares(demand, model) for demand in demands]
        return [] if None in readings else [each for each in readings if each is not None]

    def present(self) -> list[Placed]:
        return list(self.placed.values())

    def running(self) -> list[Placed]:
        return [each for each in self.placed.values() if not each.stopping]

    def staying(self, without: Collection[str] = ()) -> list[Placed]:
        """Those that are left once the pods that can be counted on to stop have done so."""
        return [
            each
            for key, each in self.placed.items()
            if key not in without and (not each.stopping or self.now >= self.stuck_at(each))
        ]

    def waiting(self) -> list[Pod]:
        return [
            pod
            for key, pod in self.pods.items()
            if key not in self.placed and not pod.gated and pod.phase != "Succeeded"
        ]

    def members(self, gang: str) -> list[Pod]:
        """Those that run."""
        return [each.pod for each in self.running() if each.pod.gang == gang]

    def strength(self, gang: str) -> int:
        """The members that count toward its size."""
        done = [p for p in self.pods.values() if p.gang == gang and p.phase == "Succeeded"]
        return len(self.members(gang)) + len(done)

    def jobs(self) -> list[Job]:
        """What waits for GPUs, without the gangs that lack members."""
        jobs, gangs = [], dict[str, list[Pod]]()
        for pod in self.waiting():
            if pod.ask.cards and pod.gang and self.strength(pod.gang) < pod.gang_size:
                gangs.setdefault(pod.gang, []).append(pod)
            elif pod.ask.cards:
                jobs.append(Job(pod.key, (pod,), self.since[pod.key], pod.priority))
        for name, pods in gangs.items():
            if len(pods) >= (lacking := pods[0].gang_size - self.strength(name)):
                since = min(self.since[pod.key] for pod in pods)
                priority = min(pod.priority for pod in (*pods, *self.members(name)))
                jobs.append(Job(name, tuple(pods[:lacking]), since, priority))
        return jobs

    def queued_at(self, job: Job) -> float:
        return min(self.queued[pod.key] for pod in job.pods)

    def job_of(self, key: str) -> Job | None:
        names = (key, self.pods[key].gang) if key in self.pods else ()
        return next((job for job in self.jobs() if job.name in names), None)

    def healthy(self, budget: Budget) -> int:
        return sum(budget.covers.matches(each.pod) and each.pod.ready for each in self.running())

    def refusal(self, victims: Iterable[Pod]) -> str:
        """Why the Eviction API would refuse one of these pods, if the unready go first."""
        taken = dict.fromkeys((budget.name for budget in self.budgets), 0)
        for pod in sorted(victims, key=lambda pod: pod.ready):
            budgets = [budget for budget in self.budgets if budget.covers.matches(pod)]
            if not budgets or pod.phase == "Pending":
                continue
            if len(budgets) > 1:
                return f"{pod.key} is under two budgets"
            (budget,) = budgets
            healthy = self.healthy(budget) - taken[budget.name]
            if not pod.ready and (budget.always_allows_unready or healthy >= budget.available > 0):
                continue
            if healthy <= budget.available:
                return f"{budget.name} does not allow {pod.key} to go"
            taken[budget.name] += 1
        return ""

    def deadlines(self) -> list[float]:
        """The moments at which time alone changes what the rules say."""
        stopping = [each for each in self.placed.values() if each.stopping]
        runtimes = {team.min_runtime for team in self.quotas.teams.values()}
        return [
            *map(self.stuck_at, stopping),
            *map(self.uncounted_at, stopping),
            *(self.began[key] + seconds for key in self.placed for seconds in runtimes if seconds),
            *(self.since[pod.key] + s for pod in self.waiting() for s in (AGED_S, OVERDUE_S)),
            *(self.queued[pod.key] + OVERDUE_S for pod in self.waiting()),
            *(at + REPLACEMENT_S for _, at in self.ended.values()),
        ]
