"""Plays the operators on a `Site`, with objects and pods of the shapes that the real ones make."""

import copy
import hashlib
from functools import partial

import msgspec

from consumers.placement.policies import make_policy
from consumers.scheduler.scheduler import Scheduler
from consumers.state.view import View
from pipeline.request import DEFAULT_POLICY
from tests.support.manifests import pod
from tests.support.site import ZONE, Site

JOBSET, LWS = "jobset.sigs.k8s.io", "leaderworkerset.sigs.k8s.io"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def template(labels=None, annotations=None, priority=0, **options):
    spec = pod(spec={"priority": priority, "schedulerName": "gpubus"}, **options)["spec"]
    return {"metadata": {"labels": labels or {}, "annotations": annotations or {}}, "spec": spec}


def _object(api, kind, name, spec, annotations=None):
    metadata = {"name": name, "namespace": "default", "uid": f"uid-{name}"}
    metadata["annotations"] = annotations or {}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}


def replicated(name, pods, each, replicas=1, after=None, completions=None):
    spec = {"parallelism": pods, "completions": completions or pods, "template": each}
    waits = [{"name": other, "status": status} for other, status in (after or {}).items()]
    return {"name": name, "replicas": replicas, "template": {"spec": spec}, "dependsOn": waits}


def job_set(name, *jobs, in_order=False, exclusive=False, annotations=None):
    order = {"startupPolicyOrder": "InOrder" if in_order else "AnyOrder"}
    notes = (annotations or {}) | (
        {f"alpha.{JOBSET}/exclusive-topology": ZONE} if exclusive else {}
    )
    spec = {"replicatedJobs": list(jobs), "startupPolicy": order}
    return _object("jobset.x-k8s.io/v1alpha2", "JobSet", name, spec, notes)


def leader_worker_set(name, replicas, size, worker, leader=None, ready=False, exclusive=False):
    group = {"size": size, "workerTemplate": worker, "leaderTemplate": leader}
    policy = "LeaderReady" if ready else "LeaderCreated"
    spec = {"replicas": replicas, "startupPolicy": policy, "leaderWorkerTemplate": group}
    notes = {f"{LWS}/exclusive-topology": ZONE} if exclusive else {}
    return _object("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name, spec, notes)


def ray_cluster(name, workers, worker, head=None, least=0, autoscaling=False):
    group = {"groupName": "gpu", "replicas": workers, "minReplicas": least, "template": worker}
    spec = {"headGroupSpec": {"template": head or template()}, "workerGroupSpecs": [group]}
    return _object("ray.io/v1", "RayCluster", name, spec | {"enableInTreeAutoscaling": autoscaling})


def pytorch_job(name, workers, each, **more):
    roles = {"Master": {"template": each}, "Worker": {"replicas": workers, "template": each}}
    return _object("kubeflow.org/v1", "PyTorchJob", name, {"pytorchReplicaSpecs": roles} | more)


class Operators(Site):
    """Each second, every object gets the pods that its operator would make by then."""

    def __init__(self, *widths, **options):
        self._others = {}
        super().__init__(*widths, **options)
        self.objects, self.succeeded, self.unready = {}, {}, False
        self._made, self._live = 0, {}

    def create(self, *objects, seconds=4):
        for each in objects:
            self.objects[each["metadata"]["name"]] = each
            self.cluster.apply(each)
            self.run(1)
        self.run(seconds)

    def remove(self, name):
        del self.objects[name]
        self.end(*(uid for uid, each in self.cluster.pods.items() if each.metadata.labels["app"] == name))  # fmt: skip

    def lose(self, *names):
        self.end(*map(self._live.get, names))

    def succeed(self, *names):
        self.succeeded |= {name: self.cluster.pods[self._live[name]] for name in names}
        self.lose(*names)

    def node_of(self, name):
        found = self.cluster.pods.get(self._live.get(name))
        return found and found.spec.node_name

    def restart(self, shuffle=list.reverse):
        """A new server lists the objects and the pods, in some order."""
        cluster, now = self.cluster, self.view.now
        old, self.view = self.view, View()
        self.scheduler = Scheduler(self.view, make_policy(DEFAULT_POLICY), cluster.settings)
        cluster.view, cluster.scheduler = self.view, self.scheduler
        self.view.now, self.view.watched_kinds = now, old.watched_kinds
        cluster._publish([record for node in cluster.nodes.values() for record in node.records()])
        others = [each for each in self._others.values() if each["kind"] != "Pod"]
        steps = [partial(cluster.apply, each) for each in (*others, *self.objects.values())]
        steps += [partial(cluster._show, uid) for uid in cluster.pods]
        shuffle(steps)
        for step in steps:
            step()
        self.view.nodes_listed({each["metadata"].get("uid", "") for each in others})
        self.view.pods_listed(set(cluster.pods), now)
        cluster._active |= dict.fromkeys(cluster.pods)
        cluster._assumed.clear()

    def apply(self, *manifests):
        super().apply(*manifests)
        self._others |= {(each["kind"], each["metadata"]["name"]): each for each in manifests}

    def give(self, node, resources):
        super().give(node, resources)
        manifest = msgspec.to_builtins(self.cluster.nodes[node].manifest())
        self._others["Node", node] = manifest | {"kind": "Node"}

    def held(self):
        """The cards that are charged but not booked, as the names of their nodes."""
        return "".join(sorted(each.node for each in self.view.ledger.tentative.values()))

    def run(self, seconds, every=1):
        for _ in range(0, seconds, every):
            for each in self.objects.values():
                for name, made in getattr(self, f"_{each['kind']}")(each, each["metadata"]["name"]):
                    if self.node_of(name) is None and name not in self.succeeded:
                        self._make(name, made, each)
            super().run(1, every)

    def _make(self, name, made, owner):
        self._made += 1
        uid = self._live[name] = f"{name}.{self._made}"
        own = owner["metadata"]
        reference = {
            "kind": owner["kind"],
            "name": own["name"],
            "uid": own["uid"],
            "controller": True,
        }
        made["metadata"] |= {"name": name, "namespace": own["namespace"], "uid": uid}
        made["metadata"].setdefault("ownerReferences", [reference])
        made["metadata"]["labels"]["app"] = own["name"]
        self.apply(made | {"kind": "Pod"})

    def _ready(self, name):
        return name in self.succeeded or (self.node_of(name) and not self.unready)

    def _follow(self, made, key, group, leader):
        """The first pod keeps other groups out of its zone, and the others are sent after it."""
        if leader is None:
            others = [{"key": key, "operator": "Exists"}, {"key": key, "operator": "NotIn", "values": [group]}]  # fmt: skip
            terms = {"podAffinity": {"matchLabels": {key: group}}, "podAntiAffinity": {"matchExpressions": others}}  # fmt: skip
            made["spec"]["affinity"] = {kind: {_REQUIRED: [{"topologyKey": ZONE, "labelSelector": each}]} for kind, each in terms.items()}  # fmt: skip
        elif node := self.node_of(leader):
            made["spec"]["nodeSelector"] = {ZONE: self.view.residents.labels_of(node)[ZONE]}
        return leader is None or bool(self.node_of(leader))

    def _JobSet(self, given, name):
        pods, notes, before = {}, given["metadata"]["annotations"], None
        for each in given["spec"]["replicatedJobs"]:
            role, spec = each["name"], each["template"]["spec"]
            waits = {dependency["name"]: dependency["status"] for dependency in each["dependsOn"]}
            if before and given["spec"]["startupPolicy"]["startupPolicyOrder"] == "InOrder":
                waits[before] = "Ready"
            places = [
                (job, n) for job in range(each["replicas"]) for n in range(spec["parallelism"])
            ]
            pods[before := role] = [f"{name}-{role}-{job}-{n}" for job, n in places]
            met = {"Ready": self._ready, "Complete": self.succeeded.__contains__}
            if not all(met[status](p) for other, status in waits.items() for p in pods[other]):
                continue
            for (job, number), pod_name in zip(places, pods[role], strict=True):
                made, key = copy.deepcopy(spec["template"]), f"{name}-{role}-{job}"
                own = {"jobset-name": name, "jobset-uid": f"uid-{name}", "replicatedjob-name": role}
                digest = hashlib.sha1(f"default/{key}".encode()).hexdigest()
                own |= {"job-index": str(job), "job-key": digest, "restart-attempt": "0"}
                made["metadata"]["labels"] |= {f"{JOBSET}/{k}": v for k, v in own.items()}
                made["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"] = str(number)  # fmt: skip
                made["metadata"]["ownerReferences"] = [{"kind": "Job", "name": key, "uid": key, "controller": True}]  # fmt: skip
                if (exclusive := f"alpha.{JOBSET}/exclusive-topology") in notes:
                    made["metadata"]["annotations"][exclusive] = ZONE
                    if not self._follow(made, f"{JOBSET}/job-key", digest, f"{key}-0" if number else None):  # fmt: skip
                        continue
                yield pod_name, made

    def _LeaderWorkerSet(self, given, name):
        spec, notes = given["spec"], given["metadata"]["annotations"]
        group = spec["leaderWorkerTemplate"]
        for index in range(spec["replicas"]):
            leader = f"{name}-{index}"
            for number in range(group["size"]):
                if number and spec["startupPolicy"] == "LeaderReady" and not self._ready(leader):
                    break
                made = copy.deepcopy((not number and group["leaderTemplate"]) or group["workerTemplate"])  # fmt: skip
                own = {"name": name, "group-index": index, "worker-index": number, "group-key": leader}  # fmt: skip
                made["metadata"]["labels"] |= {f"{LWS}/{k}": str(v) for k, v in own.items()}
                written = made["metadata"]["annotations"]
                written |= notes | {f"{LWS}/size": str(group["size"])}
                made["metadata"]["annotations"] = {k: v.replace("{group}", leader) for k, v in written.items()}  # fmt: skip
                if not notes or self._follow(made, f"{LWS}/group-key", leader, leader if number else None):  # fmt: skip
                    yield (f"{leader}-{number}" if number else leader), made

    def _RayCluster(self, given, name):
        head = {"groupName": "headgroup", "replicas": 1} | given["spec"]["headGroupSpec"]
        for group in (head, *given["spec"]["workerGroupSpecs"]):
            for number in range(group["replicas"]):
                made = copy.deepcopy(group["template"])
                made["metadata"]["labels"] |= {"ray.io/cluster": name, "ray.io/group": group["groupName"]}  # fmt: skip
                yield f"{name}-{group['groupName']}-{number}", made

    def _PyTorchJob(self, given, name):
        for role, each in given["spec"]["pytorchReplicaSpecs"].items():
            for number in range(each.get("replicas", 1)):
                made = copy.deepcopy(each["template"])
                own = {"job-name": name, "replica-type": role.lower(), "replica-index": str(number)}
                made["metadata"]["labels"] |= {f"training.kubeflow.org/{k}": v for k, v in own.items()}  # fmt: skip
                yield f"{name}-{role.lower()}-{number}", made
