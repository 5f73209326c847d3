"""Warns of a pod that its quota could never let run. It is admitted, as the quota may be raised."""

from typing import Any

import msgspec
from msgspec.structs import replace

from consumers.explain.quotas import beyond_max
from consumers.placement.evaluation import Evaluation
from consumers.state.pods import summarize
from pipeline.kube.objects import Pod
from pipeline.routing import Review, RoutingSettings, review


def quota_review(
    manifest: dict[str, Any], settings: RoutingSettings, evaluation: Evaluation | None, **known: Any
) -> Review:
    """`review`, with those warnings added."""
    found = review(manifest, settings, **known)
    if evaluation is None or found.outcome != "routed":
        return found
    if not evaluation.quota_cost.quotas.of(
        found.pod.get("metadata", {}).get("namespace", "default")
    ):
        return found
    pod = summarize(msgspec.convert(found.pod, Pod), settings.gpushare_unit)
    evaluation.index.catch_up()  # What a pod costs depends on the cards that there are.
    return replace(found, warnings=(*found.warnings, *beyond_max(evaluation.quota_cost, pod)))
