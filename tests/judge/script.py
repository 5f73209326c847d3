"""Writes a record by hand, round by round."""

from benchmarks.judge.case import GPU, USABLE_MIB, key_of, merged
from benchmarks.judge.fit import PROFILES
from benchmarks.judge.manifests import Builder, Size, Workload
from benchmarks.judge.oracle import judge
from benchmarks.judge.pods import read_pod
from benchmarks.judge.record import Applied, Bound, Deleted, Evicted, Gone, Round, Share

CARD = Size()


class Script:
    """Pods are named without their namespace, and nodes by their number."""

    def __init__(self, *cards, quotas=None, **node):
        self.b = Builder("made-up", "t")
        self.nodes = [
            self.b.node(count, zone="ab"[at % 2], **node) for at, count in enumerate(cards)
        ]
        for team, amounts in (quotas or {}).items():
            self.b.quota(team, GPU, *amounts)
        self.pods, self.rounds, self.events, self.now = {}, [], [], 0.0

    def create(self, name, sizes=(CARD,), on=(), **fields):
        """`on` has each pod's node and cards, and then the round ends."""
        self.b.create(Workload(name, sizes, **fields))
        for manifest in self.b.case.steps[-1].pods:
            self.pods[manifest["metadata"]["name"]] = manifest
            self.events.append(Applied(manifest))
        for number, place in enumerate(on):
            self.bind(f"{name}-{number}", *place)
        return self.rest() if on else self

    def bind(self, name, number, *cards, start=0):
        ask, node = read_pod(self.pods[name]).ask, self.nodes[number]
        size = (ask.mib, ask.cores) if ask.mib else (USABLE_MIB[node.model], 100)
        size = (PROFILES[ask.profile].mib, 14, ask.profile, start) if ask.profile else size
        return self.add(
            Bound(self.key(name), node.name, tuple(Share(card, *size) for card in cards))
        )

    def key(self, name):
        return key_of(self.pods[name])

    def add(self, *events):
        self.events += events
        return self

    def edit(self, name, patch):
        self.pods[name] = merged(self.pods[name], patch)
        return self.add(Applied(self.pods[name]))

    def evict(self, *names, job="job-0", cause="Preempted"):
        return self.add(*(Evicted(self.key(name), cause, job and self.key(job)) for name in names))

    def delete(self, name):
        return self.add(Deleted(self.key(name)))

    def gone(self, *names):
        return self.add(*(Gone(self.key(name)) for name in names))

    def rest(self, seconds=2):
        self.rounds.append(
            Round(0, self.now, self.now + seconds, tuple((self.now, e) for e in self.events))
        )
        self.now, self.events = self.now + seconds, []
        return self

    def finding(self):
        """Only the last round may have one."""
        assert judge(self.b.case, self.rounds).findings == []
        return next((each.kind for each in judge(self.b.case, self.rest().rounds).findings), None)
