"""Operators' jobs come, change and go at random, and the rules of docs/gangs.md always hold.

For a longer run, set GPUBUS_TEST_SEEDS to a range such as 0:2000.
"""

import os
import random
from collections import Counter

import pytest

from consumers.explain.queue import QueueReport
from tests.scheduler.test_maintenance import plan_drain
from tests.support.manifests import gang_labels
from tests.support.operators import (
    LWS,
    Operators,
    job_set,
    leader_worker_set,
    pytorch_job,
    ray_cluster,
    replicated,
    template,
)
from tests.support.quotas import team

SEEDS = range(*map(int, os.environ.get("GPUBUS_TEST_SEEDS", "0:16").split(":")))
WIDTHS, ZONES = (4, 3, 2, 2), "wxyz"
TEAMS = [team("p", guarantee={"T4": 4}), team("q", guarantee={"T4": 3}, limit={"*": 8})]

# Each makes groups that need `n` cards, and has this many more pods without GPUs.
KINDS = {
    "JobSet": (0, lambda name, n, gpu, cpu: job_set(name, replicated("w", 1, gpu, replicas=n))),
    "in order": (0, lambda name, n, gpu, cpu: job_set(name, replicated("d", 1, gpu), replicated("w", n - 1, gpu), in_order=True)),
    "driver": (1, lambda name, n, gpu, cpu: job_set(name, replicated("d", 1, cpu), replicated("w", n, gpu), in_order=True)),
    "launcher": (1, lambda name, n, gpu, cpu: job_set(name, replicated("w", n, gpu), replicated("l", 1, cpu, after={"w": "Ready"}))),
    "exclusive JobSet": (0, lambda name, n, gpu, cpu: job_set(name, replicated("w", n, gpu), exclusive=True)),
    "LWS": (0, lambda name, n, gpu, cpu: leader_worker_set(name, 2, n, gpu)),
    "leader first": (0, lambda name, n, gpu, cpu: leader_worker_set(name, 2, n, gpu, ready=True)),
    "leader without GPUs": (1, lambda name, n, gpu, cpu: leader_worker_set(name, 1, n + 1, gpu, cpu, ready=True)),
    "exclusive LWS": (0, lambda name, n, gpu, cpu: leader_worker_set(name, 1, n, gpu, exclusive=True)),
    "Ray": (1, lambda name, n, gpu, cpu: ray_cluster(name, n, gpu, cpu)),
    "PyTorch": (0, lambda name, n, gpu, cpu: pytorch_job(name, n - 1, gpu)),
}  # fmt: skip


class Campaign(Operators):
    def __init__(self, seed):
        super().__init__(*WIDTHS, zones=ZONES, gate_over=seed % 3)
        self.draw, self.given, self.log = random.Random(seed), {}, []
        self.with_teams = seed % 4 == 3
        self.apply(*TEAMS * self.with_teams)
        self.view.watched_kinds |= {"JobSet/", "LeaderWorkerSet/", "RayCluster/", "PyTorchJob/"}
        self.hurt = set()
        """The groups that may be partial through no fault of the scheduler."""

    def manifest(self, name):
        given = self.given[name]
        others, make = KINDS[given["kind"]]
        labels = gang_labels(name, given["cards"] + others) if given["marked"] else {}
        labels |= {"edition": given["edition"]}
        pods = (template(labels, priority=given["priority"], **ask) for ask in ({"gpu": 1}, {}))
        made = make(name, given["cards"], *pods)
        made["metadata"]["namespace"] = given["namespace"]
        return made

    def groups(self):
        """How many pods with GPUs run in each group that has any such pod."""
        found = Counter()
        for pod in self.view.pods.values():
            found[self.group_of(pod)] += bool(pod.node) and not pod.terminating
        return found

    def group_of(self, pod):
        return pod.labels["app"], pod.labels.get(f"{LWS}/group-index")

    def needs(self, group):
        return self.given[group[0]]["cards"]

    # What happens.

    def come(self):
        draw, name = self.draw, f"j{len(self.log)}"
        self.given[name] = {
            "kind": draw.choice(list(KINDS)),
            "cards": draw.randint(2, 4),
            "marked": draw.random() < 0.3,
            "priority": draw.choice([0, 0, 5, 9]),
            "namespace": draw.choice("pq"),
            "edition": "0",
        }
        self.objects[name] = self.manifest(name)
        self.run(draw.choice([0, 0, 2]))  # The watch of its kind may be behind that of the pods.
        self.cluster.apply(self.objects[name])
        return name, self.given[name]

    def go(self, name=None):
        name = name or self.draw.choice(list(self.objects))
        kind, key = self.objects[name]["kind"], f"{self.given[name]['namespace']}/{name}"
        if self.draw.random() < 0.5:
            self.view.workload_seen(kind, key, None)
        self.remove(name)
        self.view.workload_seen(kind, key, None)
        return name

    def lose_a_pod(self):
        if not (uids := sorted(self.view.pods)):
            return None
        self.hurt.add(group := self.group_of(lost := self.view.pods[self.draw.choice(uids)]))
        others = [pod.uid for pod in self.view.pods.values() if self.group_of(pod) == group]
        self.end(lost.uid)
        if lost.labels.get(f"{LWS}/worker-index") == "0":  # Its workers are collected later.
            self.run(1)
            self.end(*(uid for uid in others if uid in self.cluster.pods))
        return lost.uid

    def edit(self):
        given = self.given[name := self.draw.choice(list(self.objects))]
        given["edition"] = str(len(self.log))
        if given["kind"] == "Ray" and not given["marked"]:
            given["cards"] = self.draw.randint(2, 4)
            self.hurt.add((name, None))
        self.objects[name] = self.manifest(name)
        self.cluster.apply(self.objects[name])
        for number in range(given["cards"], 4):
            if self.node_of(f"{name}-gpu-{number}") is not None:
                self.cluster.end(self._live[f"{name}-gpu-{number}"])
        return name, given["cards"]

    def new_server(self):
        self.restart(self.draw.shuffle)

    def slow_leaders(self):
        self.unready = not self.unready
        return self.unready

    def drain_ahead(self):
        plan_drain(self, node := self.draw.choice("abcd"), in_s=10**6)
        return node

    def wait(self):
        self.run(700, every=350)

    def event(self):
        kinds = [self.come] * 4
        if self.objects:
            kinds += [self.go, self.go, self.lose_a_pod, self.edit, self.new_server]
            kinds += [self.slow_leaders, self.drain_ahead, self.wait]
        happen = self.draw.choice(kinds)
        self.log.append((happen.__name__, happen()))

    # What has to hold.

    def come_to_rest(self):
        for _ in range(12):
            before = len(self.evicted), self.groups(), self._made
            self.run(3)
            if before == (len(self.evicted), self.groups(), self._made):
                return
        pytest.fail("the evictions do not end")

    def check(self):
        view, groups = self.view, self.groups()
        held = Counter(self.group_of_held(uid) for uid in view.ledger.tentative)
        for group, running in groups.items():
            if running in (0, self.needs(group)):
                self.hurt.discard(group)
                assert not held[group], f"room is held for {group} in vain"
            elif held[group]:
                self.hurt.add(group)  # A higher priority may take that room.
                assert self.unready or running + held[group] < self.needs(group)
            else:
                assert group in self.hurt, f"{group} is partial after {self.log}"
        free = sum(WIDTHS) - groups.total() - held.total()
        waiting = {self.group_of(pod) for pod in view.pods.values() if not pod.node}
        wants = {group: self.needs(group) - groups[group] - held[group] for group in waiting}
        exclusive = any("exclusive" in self.given[name]["kind"] for name in self.objects)
        if wants and not (self.with_teams or exclusive):
            assert max(wants.values()) > free, f"{wants} wait after {self.log}"
        for job in self.scheduler.queue.resuming.values():
            assert self.group_of_held(job.pods[0].uid) in self.hurt, f"{job.name} goes first"
        report = QueueReport(view, self.scheduler, view.now)
        items = list(report.items())
        for pod in view.unbound.values():
            report.turn(pod, items)

    def group_of_held(self, uid):
        members = self.view.gangs.members[self.view.gangs.name_of(uid)]
        return self.group_of(next(filter(None, map(self.view.pods.get, members))))


@pytest.mark.parametrize("seed", SEEDS)
def test_groups_start_whole_and_leave_nothing_behind(seed):
    site = Campaign(seed)
    for _ in range(16):
        site.event()
        site.come_to_rest()
        site.check()

    site.unready = False
    for name in list(site.objects):
        site.come_to_rest()
        site.check()
        assert any(site.groups().values()), "nothing runs on an empty cluster"
        site.go(name)
    view, queue = site.view, site.scheduler.queue
    kept = vars(view.gangs) | {"unbound": view.unbound, "heads": view.heads, "jobs": queue.jobs}
    kept |= {
        "charges": list(view.ledger),
        "residents": view.residents.all,
        "in line": queue.entries,
    }
    kept |= {name: getattr(view, name) for name in ("_readers_of", "_records", "_expectations")}
    assert {name: each for name, each in kept.items() if each} == {}
