"""The kubelet's own count of `aliyun.com/gpu-mem`."""

from collections.abc import Iterable

from consumers.state.view import View
from pipeline.kube.objects import Pod
from pipeline.manifests import GPUSHARE_MEMORY, gpushare_units

OUT_OF_UNITS = f"the kubelet counts {GPUSHARE_MEMORY} in plain units and has too few"


def out_of_units(view: View, pod: Pod, names: Iterable[str]) -> dict[str, str]:
    """Where the kubelet would fail the pod for good. To it, `4Gi` is four billion units."""
    offers = view.gpushare_offers
    if not offers or not (units := gpushare_units(pod)):
        return {}
    return {name: OUT_OF_UNITS for name in names if offers.get(name, units) < units}
