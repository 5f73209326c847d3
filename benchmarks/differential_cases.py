"""Seeded clusters and pods for the differential test. Values recur, so exact fits are common."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from benchmarks.audit import Json
from pipeline.request import GPU_RESOURCE, SCHEDULER_NAME

T = TypeVar("T")

NAMESPACES = ("diff-red", "diff-green", "diff-blue")
RUNTIME_CLASS: Json = {
    "metadata": {"name": "diff-sandbox"},
    "handler": "kata",
    "overhead": {"podFixed": {"cpu": "500m", "memory": "512Mi"}},
}
_HOSTNAME, _ZONE, _RACK = "kubernetes.io/hostname", "topology.kubernetes.io/zone", "rack"
_REGION, _OLD_ZONE = "topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/zone"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_NODE_LABELS = {
    _ZONE: ("a", "b", "c"),
    _RACK: ("r1", "r2", "r3", "r4"),
    "generation": ("7", "08", "10", "1_0", "new"),
}
_POD_LABELS = {"app": ("web", "db", "train", "cache"), "rev": ("1", "2")}
_DEVICES = {"rdma/hca": ("1", "2"), "example.com/fpga": ("1",), "hugepages-2Mi": ("512Mi", "1Gi")}
_TAINTS = (
    {"key": "team", "value": "ml", "effect": "NoSchedule"},
    {"key": "team", "value": "web", "effect": "NoExecute"},
    {"key": "spot", "effect": "NoSchedule"},
    {"key": "spot", "effect": "PreferNoSchedule"},
)
_TOLERATIONS = (
    *_TAINTS,
    {"operator": "Exists"},
    {"operator": "Exists", "effect": "NoSchedule"},
    {"key": "team", "operator": "Exists"},
    {"key": "team", "value": "web"},
    {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
)


class Case(NamedTuple):
    namespace_labels: dict[str, dict[str, str | None]]
    nodes: list[Json]
    volumes: list[Json]
    claims: list[Json]
    """One with `ownerReferences` is a generic ephemeral volume's, and lacks its pod's UID."""
    residents: list[Json]
    fates: dict[str, str]
    """By name, the residents that are `terminating`, `finished`, `relabelled` or `resized`."""
    probes: list[Json]


def generate(seed: int, nodes: int, probes: int) -> Case:
    return _Generator(seed).case(nodes, probes)


class _Generator:
    def __init__(self, seed: int) -> None:
        self._random, self._prefix = random.Random(seed), f"s{seed}"
        self._names: list[str] = []
        self._volumes: list[Json] = []
        self._claims: list[Json] = []

    def case(self, nodes: int, probes: int) -> Case:
        self._names = [f"{self._prefix}-n{number}" for number in range(nodes)]
        residents = [self._resident(f"{self._prefix}-r{n}") for n in range(2 * nodes)]
        fates = ("terminating", "terminating", "finished", "relabelled", "resized", "resized")
        return Case(
            {name: {"tier": self._one("gold", "free", None)} for name in NAMESPACES},
            [self._node(name) for name in self._names],
            self._volumes,
            self._claims,
            residents,
            {r["metadata"]["name"]: self._one(*fates) for r in residents if self._chance(0.35)},
            [self._probe(f"{self._prefix}-p{number}") for number in range(probes)],
        )

    def _one(self, *options: T) -> T:
        return self._random.choice(options)

    def _some(self, options: Sequence[T], most: int = 2) -> list[T]:
        return self._random.sample(options, self._random.randint(1, min(most, len(options))))

    def _chance(self, chance: float) -> bool:
        return self._random.random() < chance

    def _maybe(self, chance: float, **fields: object) -> Json:
        return fields if self._chance(chance) else {}

    def _labels(self, values: dict[str, Any], chance: float) -> dict[str, str]:
        return {key: self._one(*each) for key, each in values.items() if self._chance(chance)}

    def _node(self, name: str) -> Json:
        labels = {_HOSTNAME: name} | self._labels(_NODE_LABELS, 0.85)
        labels |= self._labels({_OLD_ZONE: ("a", "b"), _REGION: ("east", "west")}, 0.25)
        room = {
            "cpu": self._one("4", "7500m", "8", "16"),
            "memory": self._one("8Gi", "8G", "16e9", "32865280Ki"),
            "ephemeral-storage": self._one("20Gi", "20G", "100Gi"),
            "pods": self._one("2", "4", "110", "110", "110"),
        }
        room |= self._labels({"rdma/hca": "124", "example.com/fpga": "02"}, 0.7)
        room |= self._labels({"hugepages-2Mi": ("1Gi", "2Gi"), GPU_RESOURCE: ("48",)}, 0.8)
        ready = [{"type": "Ready", "status": "True"}]
        return {
            "metadata": {"name": name, "labels": labels},
            "spec": self._maybe(0.2, taints=[self._one(*_TAINTS)])
            | self._maybe(0.05, unschedulable=True),
            "status": {"capacity": room, "allocatable": room, "conditions": ready},
        }

    def _pod(self, name: str, traits: Sequence[Callable[[Json], None]]) -> Json:
        namespace = self._one(NAMESPACES[0], *NAMESPACES)
        pod = {
            "metadata": {
                "name": name,
                "namespace": namespace,
                "labels": self._labels(_POD_LABELS, 0.9),
            },
            "spec": {"containers": [_container("main")], "initContainers": [], "affinity": {}},
        }
        for trait in traits:
            trait(pod)
        return pod

    def _resident(self, name: str) -> Json:
        chances = {self._sizes: 0.4, self._devices: 0.2, self._ports: 0.3, self._repelled: 0.1}
        chances |= {self._attracted: 0.1, self._spread: 0.1}  # These bind nobody else.
        traits = [trait for trait, chance in chances.items() if self._chance(chance)]
        return self._pod(name, [self._bound, *traits])

    def _bound(self, pod: Json) -> None:
        pod["spec"]["nodeName"] = self._one(*self._names)

    def _probe(self, name: str) -> Json:
        traits = [self._sizes, self._devices, self._ports, self._choosy, self._stored]
        traits += [self._attracted, self._repelled, self._spread]
        chosen = {*self._some(traits), *[self._spread] * self._chance(0.15)}
        pod = self._pod(name, [trait for trait in traits if trait in chosen])
        pod["spec"] |= self._maybe(0.5, tolerations=self._some(_TOLERATIONS))
        pod["spec"]["schedulerName"] = SCHEDULER_NAME
        pod["spec"]["containers"][0]["resources"]["limits"][GPU_RESOURCE] = "1"
        return pod

    def _containers(self, pod: Json, chance: float = 0.4) -> Iterator[Json]:
        """The main one, and perhaps new ones of each kind."""
        spec = pod["spec"]
        yield spec["containers"][0]
        for kind in ("containers", "initContainers", "initContainers", "initContainers"):
            if self._chance(chance):
                spec[kind].append(new := _container(f"{kind[0]}{len(spec[kind])}"))
                new |= self._maybe(0.5 * (kind != "containers"), restartPolicy="Always")
                yield new

    def _sizes(self, pod: Json) -> None:
        amounts = {
            "cpu": ("100m", "0.5", "1", "1500m", "2", "4", "0"),
            "memory": ("500M", "1G", "1.5Gi", "4Gi", "4e9", "8G", "100m"),
            "ephemeral-storage": ("1Gi", "10G", "10Gi", "20Gi"),
        }
        if self._chance(0.25):  # The pod's own figure has to cover its containers.
            amounts |= {"cpu": ("100m", "0.25"), "memory": ("100M", "128Mi")}
            whole = self._labels({"cpu": ("2", "4", "7500m"), "memory": ("2G", "8Gi")}, 0.7)
            pod["spec"]["resources"] = {self._one("requests", "limits"): whole}
        for container in self._containers(pod):
            kind = self._one("requests", "requests", "limits")
            container["resources"][kind] |= self._labels(amounts, 0.6)
        pod["spec"] |= self._maybe(0.25, runtimeClassName=RUNTIME_CLASS["metadata"]["name"])

    def _devices(self, pod: Json) -> None:
        for container in self._containers(pod, 0.25):
            limits = container["resources"]["limits"]
            limits |= self._labels(_DEVICES, 0.45)
            if "resources" in pod["spec"]:
                limits.pop("hugepages-2Mi", None)
            elif "hugepages-2Mi" in limits and "cpu" not in limits:
                container["resources"]["requests"].setdefault("cpu", "100m")

    def _ports(self, pod: Json) -> None:
        on_host = pod["spec"]["hostNetwork"] = self._chance(0.25)
        numbers = self._random.sample((80, 443, 8080), 3)
        for container, number in zip(self._containers(pod), numbers, strict=False):
            port = {"containerPort": number} | self._maybe(0.8 * (not on_host), hostPort=number)
            port |= self._maybe(0.3, protocol=self._one("TCP", "UDP", "SCTP"))
            port |= self._maybe(0.4, hostIP=self._one("0.0.0.0", "10.0.0.1", "10.0.0.2", "::"))
            container["ports"] = [port]

    def _expression(self, values: dict[str, Any]) -> Json:
        key = self._one(*values)
        if key == "generation":
            return {"key": key, "operator": self._one("Gt", "Lt"), "values": [self._one("8", "9")]}
        operator = self._one("In", "In", "NotIn", "Exists", "DoesNotExist")
        listed = {"values": self._some(values[key])} if operator.endswith("In") else {}
        return {"key": key, "operator": operator} | listed

    def _node_terms(self) -> Json:
        def term() -> Json:
            by_name = {"key": "metadata.name", "operator": self._one("In", "NotIn")}
            found = self._maybe(0.25, matchFields=[by_name | {"values": [self._one(*self._names)]}])
            expressions = [self._expression(_NODE_LABELS) for _ in range(self._one(1, 1, 2))]
            return found | self._maybe(0.5 if found else 0.95, matchExpressions=expressions)

        return {"nodeSelectorTerms": [term() for _ in range(self._one(1, 1, 2))]}

    def _choosy(self, pod: Json) -> None:
        pod["spec"]["nodeSelector"] = self._labels(_NODE_LABELS, 0.15)
        pod["spec"]["affinity"] |= self._maybe(0.8, nodeAffinity={_REQUIRED: self._node_terms()})

    def _rule(self, pod: Json, keys: Sequence[str]) -> Json:
        """What affinity terms and spread constraints have in common."""
        apps, own = {"app": _POD_LABELS["app"]}, pod["metadata"]["labels"].get("app", "web")
        if self._chance(0.15):  # A job of which no pod runs yet.
            own = pod["metadata"]["labels"]["app"] = pod["metadata"]["name"]
        selector = self._one(
            *[{"matchLabels": {"app": own}}] * 5,
            *[{"matchLabels": self._labels(apps, 1)}] * 2,
            *[{"matchExpressions": [self._expression(apps)]}] * 2,
            {},
            None,
        )
        rule = {"topologyKey": self._one(*keys), "labelSelector": selector}
        return rule | self._maybe(0.3 * (selector is not None), matchLabelKeys=["rev"])

    def _terms(self, pod: Json, keys: Sequence[str]) -> Json:
        terms = [self._rule(pod, keys) for _ in range(self._one(1, 1, 1, 2))]
        for term in terms:
            if "matchLabelKeys" in term and self._chance(0.4):
                term["mismatchLabelKeys"] = term.pop("matchLabelKeys")
            tier = {"tier": ("gold", "free")}
            # With NotIn or DoesNotExist here, kube-scheduler 1.34 looks at all namespaces for a new
            # pod's terms, against its manual. The model follows the manual.
            listed = {"key": "tier", "operator": "In", "values": self._some(tier["tier"])}
            spaces = self._one(
                {},
                {"matchLabels": self._labels(tier, 1)},
                {
                    "matchExpressions": [
                        listed if "nodeName" not in pod["spec"] else self._expression(tier)
                    ]
                },
            )
            term |= self._maybe(0.25, namespaces=self._some(NAMESPACES))
            term |= self._maybe(0.3, namespaceSelector=spaces)
        return {_REQUIRED: terms}

    def _attracted(self, pod: Json) -> None:
        pod["spec"]["affinity"]["podAffinity"] = self._terms(pod, (_HOSTNAME, _ZONE, _RACK))

    def _repelled(self, pod: Json) -> None:
        keys = (_HOSTNAME, _HOSTNAME, _ZONE, _RACK)
        pod["spec"]["affinity"]["podAntiAffinity"] = self._terms(pod, keys)

    def _spread(self, pod: Json) -> None:
        rules = [self._rule(pod, [key]) for key in self._some((_HOSTNAME, _ZONE, _RACK))]
        for rule in rules:
            hard = self._chance(0.9)
            rule["whenUnsatisfiable"] = "DoNotSchedule" if hard else "ScheduleAnyway"
            rule["maxSkew"] = self._one(1, 1, 1, 2)
            rule |= self._maybe(0.3 * hard, minDomains=self._one(2, 3, 4, 5))
            rule |= self._maybe(0.4, nodeAffinityPolicy=self._one("Honor", "Ignore"))
            rule |= self._maybe(0.5, nodeTaintsPolicy=self._one("Honor", "Honor", "Ignore"))
            if rule["labelSelector"] and self._chance(0.5):  # So that no domain is empty.
                rule["labelSelector"] = {"matchExpressions": [{"key": "app", "operator": "Exists"}]}
        pod["spec"]["topologySpreadConstraints"] = rules
        if self._chance(0.3):
            self._choosy(pod)

    def _stored(self, pod: Json) -> None:
        owner, space = pod["metadata"]["name"], pod["metadata"]["namespace"]
        modes, size = {"accessModes": ["ReadWriteOnce"]}, {"storage": "1Gi"}
        asked = modes | {"resources": {"requests": size}}
        for own in self._some(("data", "scratch")):
            name, zones = f"{owner}-{own}", ("a", "b", "a__c")
            labels = self._labels({_ZONE: zones, _OLD_ZONE: zones, _REGION: ("east",)}, 0.25)
            spec = modes | {"capacity": size, "nfs": {"server": "files.invalid", "path": "/"}}
            terms = [term for term in self._node_terms()["nodeSelectorTerms"] if term]
            required = {"required": {"nodeSelectorTerms": terms}}
            spec |= self._maybe(0.5 * bool(terms), nodeAffinity=required)
            self._volumes.append({"metadata": {"name": name, "labels": labels}, "spec": spec})
            bound = {"pv.kubernetes.io/bind-completed": "yes"}
            metadata: Json = {"name": name, "namespace": space, "annotations": bound}
            source: Json = {"persistentVolumeClaim": {"claimName": name}}
            if own == "scratch":
                source = {"ephemeral": {"volumeClaimTemplate": {"spec": asked}}}
                maker = {"apiVersion": "v1", "kind": "Pod", "name": owner, "controller": True}
                metadata["ownerReferences"] = [maker]
            self._claims.append({"metadata": metadata, "spec": asked | {"volumeName": name}})
            pod["spec"].setdefault("volumes", []).append({"name": own} | source)


def _container(name: str) -> Json:
    return {"name": name, "image": "none", "resources": {"requests": {}, "limits": {}}}
