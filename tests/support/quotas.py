"""Builders of quota manifests, and teams that compete on the pure fold."""

import msgspec

from pipeline.quotas import QUOTA_KINDS, QuotaObject
from tests.support.manifests import NAMES, waiter
from tests.support.preempting import READY, Rig

NOS, PLUGINS = "nos.nebuly.com/v1alpha1", "scheduling.x-k8s.io/v1alpha1"
GB = "nos.nebuly.com/gpu-memory"


def capped(namespace, name="cap", **limits):
    hard = {f"limits.{NAMES.get(key, key)}": str(value) for key, value in limits.items()}
    return manifest_of("v1", "ResourceQuota", namespace, name, {"hard": hard})


def elastic(namespace, least, most=None, key=GB, api=NOS, over=None, name="team"):
    """`over` makes it a composite of these namespaces."""
    spec = {"min": {key: str(least)}} | ({} if most is None else {"max": {key: str(most)}})
    kind = "CompositeElasticQuota" if over else "ElasticQuota"
    return manifest_of(api, kind, namespace, name, spec | ({"namespaces": over} if over else {}))


def team(name, *namespaces, **spec):
    """Its one namespace has its name, unless others are given."""
    spec = {"namespaces": list(namespaces or [name])} | spec
    return {
        "apiVersion": "gpubus.io/v1alpha1",
        "kind": "Team",
        "metadata": {"name": name},
        "spec": spec,
    }


def kai_queue(name, quota=0, weight=1, limit=-1, **spec):
    gpu = {"quota": quota, "overQuotaWeight": weight, "limit": limit}
    spec = {"resources": {"gpu": gpu}} | spec
    return {
        "apiVersion": "scheduling.run.ai/v2",
        "kind": "Queue",
        "metadata": {"name": name},
        "spec": spec,
    }


def manifest_of(api, kind, namespace, name, spec):
    metadata = {"namespace": namespace, "name": name}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}


def typed(manifest):
    kind = next(k for k in QUOTA_KINDS if k == (manifest["apiVersion"], manifest["kind"]))
    return kind, msgspec.convert(manifest, QuotaObject)


def member(name, namespace=None, **options):
    """A pod of the team that its name begins with."""
    manifest = waiter(name, **options)
    manifest["metadata"]["namespace"] = namespace or name[0]
    return manifest


class Teams(Rig):
    """It also plays the scheduler, which asks again about each pod that is requeued."""

    def __init__(self, *quotas, **settings):
        super().__init__(**settings)
        self.apply(*quotas)

    def apply(self, *quotas, gone=False):
        for quota in quotas:
            self.world.view.quota_seen(*typed(quota), gone=gone)

    def submit(self, *manifests):
        """Returns the reasons of the last refusal."""
        for manifest in manifests:
            self.world.offer(manifest)
        reasons = [self.attempt(manifest["metadata"]["name"]) for manifest in manifests][-1]
        self.drain()
        return reasons

    def attempt(self, name):
        world, placer = self.world, self.world.placer
        pod = world.view.unbound.get(f"uid-{name}")
        if pod is None:
            return set()
        world.idle()
        verdict = placer.filter(pod, list(world.agents), now=world.now)
        if not verdict.passed:
            return set(verdict.refused.values())
        if plan := world.scheduler.plans.of(pod.uid):
            if plan.passed == plan.awaited:
                self._commit(plan)
            return set()
        scores = placer.prioritize(pod, verdict.passed, now=world.now)
        result = world.bind(name, max(scores, key=scores.get))
        if isinstance(result, str):
            return {result}
        world.update(name, status=READY)
        return set()

    def _commit(self, plan):
        world = self.world
        given = world.placer.begin_gang_bind(plan, now=world.now)
        for uid, assignment in {} if isinstance(given, str) else given.items():
            name = uid.removeprefix("uid-")
            annotations = {"gpubus.io/assignment": assignment.to_json()}
            world.update(name, metadata={"annotations": annotations}, spec={"nodeName": plan.nodes[uid]}, status=READY)  # fmt: skip
        world.scheduler.plans.finish(plan)

    def drain(self):
        while names := self.world.due():
            for name in names:
                self.attempt(name)

    def end(self, *names):
        self.world.end(*names)
        self.drain()

    async def settle(self, rounds=3):
        """Let the preemptor work, and its victims stop. Returns them."""
        before = len(self.evicted)
        for _ in range(rounds):
            await self.run(1)
            self.end(*self.evicted[before:])
        return self.evicted[before:]

    def bound(self):
        return sorted(pod.name for pod in self.world.view.pods.values() if pod.node)
