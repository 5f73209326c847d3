"""The kubelet's own count of `aliyun.com/gpu-mem`."""

from collections.abc import Iterable

from consumers.placement.evaluation import rule_refusal
from consumers.state.pods import summarize
from consumers.state.refusals import Refusal
from consumers.state.view import View
from pipeline.kube.objects import Pod


def out_of_units(view: View, pod: Pod, names: Iterable[str]) -> dict[str, str]:
    """Where the kubelet would fail the pod for good. To it, `4Gi` is four billion units."""
    summary = summarize(pod, view.settings.gpushare_unit)
    refused = (name for name in names if rule_refusal(view.kube_node(name), summary, vetted=True))
    return dict.fromkeys(refused, Refusal.UNITS.value)
