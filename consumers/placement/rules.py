"""The rules by which a node refuses a pod, whatever room it has.

Filter, bind, the queue, held room, victims, `plan` and `why` all obey each rule in `RULES`.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from consumers.state.facts import KubeNode
from consumers.state.pods import GpuPod
from consumers.state.refusals import Refusal
from consumers.state.volumes import Volumes
from pipeline.kube.selectors import rules_of


class Rule(NamedTuple):
    demand: Callable[[GpuPod, Volumes], Hashable]
    """All that the rule needs of a pod, or something false if it does not apply. Pods with equal
    demands share one answer."""
    refusal: Callable[[Any, KubeNode], Refusal | None]
    """Given the demand. It may read the node's name, labels, taints, units and driver."""
    stock: bool = False
    """kube-scheduler checks this too, so the nodes that it offers have passed."""


def _unselected(rules: bytes, kube: KubeNode) -> Refusal | None:
    obstacle = kube.traits and rules_of(rules).obstacle(kube.traits)
    return Refusal(obstacle) if obstacle else None


def _volumes(pod: GpuPod, volumes: Volumes) -> tuple[bytes, ...]:
    return volumes.rules(pod.namespace, pod.volume_claims) if pod.volume_claims else ()


def _volume_elsewhere(volumes: tuple[bytes, ...], kube: KubeNode) -> Refusal | None:
    return Refusal.VOLUME if any(_unselected(rules, kube) for rules in volumes) else None


def out_of_units(units: int, kube: KubeNode) -> Refusal | None:
    """The kubelet would fail the pod for good. To it, `4Gi` is four billion units."""
    counted = kube.gpushare_units is not None and kube.gpushare_units < units
    return Refusal.UNITS if counted else None


def _wrong_driver(way: str, kube: KubeNode) -> Refusal | None:
    """Without a DeviceClass that stands for its resource, a pod would start with no GPU."""
    if way == "claim":
        return None if kube.dra else Refusal.NO_DRA
    return Refusal.CLAIMS_ONLY if kube.dra == "claims" else None


RULES = [
    Rule(lambda pod, _: pod.rules, _unselected, stock=True),
    Rule(_volumes, _volume_elsewhere, stock=True),
    Rule(lambda pod, _: pod.gpushare_units, out_of_units),
    Rule(
        lambda pod, _: pod.request and ("claim" if pod.request.by_claim else "limit"), _wrong_driver
    ),
]

Demands = tuple[tuple[Rule, Hashable], ...]


def demands_of(pod: GpuPod, volumes: Volumes, *, offered: bool = False) -> Demands:
    """For nodes that kube-scheduler has `offered`, only those that it does not know of."""
    rules = [rule for rule in RULES if not rule.stock] if offered else RULES
    return tuple([(rule, demand) for rule in rules if (demand := rule.demand(pod, volumes))])


def rule_refusal(demands: Demands, kube: KubeNode | None) -> Refusal | None:
    refusals = (rule.refusal(demand, kube) for rule, demand in demands if kube)
    return next(filter(None, refusals), None)
