"""What an operator says about whose pods gpubus takes."""

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from pipeline.errors import UsageError
from pipeline.kube.objects import Taint
from pipeline.manifests import HAMI_PRIORITY, RESOURCES, GpushareUnit
from pipeline.request import SCHEDULER_NAME

Routing = Literal["all", "opt-in"]

ROUTING_LABEL = "gpubus.io/webhook"
"""`enabled` or `ignore`, on a pod or its namespace."""
HAMI_ROUTING_LABEL = "hami.io/webhook"
MODE_LABEL = "gpubus.io/mode"
SHARE_TAINT = "gpubus.io/share"
"""Routed pods tolerate it, so on a `share` node it keeps out the others with no server's help."""
CPU_TAINT = Taint(SHARE_TAINT, "short-of-cpu", "PreferNoSchedule")
"""Steers pods without GPUs elsewhere. It has that key, so that routed pods tolerate it too."""

_PART = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
_REQUIREMENT = re.compile(rf"(?P<key>({_DOMAIN}/)?{_PART})(?P<sign>!?=)(?P<value>({_PART})?)", re.A)
_TARGETS = (*RESOURCES, HAMI_PRIORITY)


class RoutingSettings(Struct, frozen=True, kw_only=True, rename="camel"):
    """Raises UsageError for a setting that could not work."""

    routing: Routing = "all"
    leave_schedulers: tuple[str, ...] = ()
    """Whole-card pods that name one of these stay with it."""
    resource_map: dict[str, str] = {}
    """A site's own name of a resource, and the name that gpubus knows it by."""
    share_node_selector: str = f"{MODE_LABEL}=share"
    """Which nodes are in `share` mode: `key=value` and `key!=value`, joined by commas."""
    ignored_namespaces: tuple[str, ...] = ()
    gpushare_unit: GpushareUnit = "GiB"

    def __post_init__(self) -> None:
        for name in self.leave_schedulers:
            if name == SCHEDULER_NAME or not re.fullmatch(_DOMAIN, name):
                raise UsageError(
                    f"--leave-scheduler: {name!r} is not the name of another scheduler; give a "
                    "schedulerName such as volcano, and repeat the flag for each"
                )
        for own, known in self.resource_map.items():
            if own in _TARGETS or not re.fullmatch(f"{_DOMAIN}/{_PART}", own, re.A):
                raise UsageError(
                    f"--map-resource: {own!r} is not a site's own name of a resource; write that "
                    "first, as in example.com/vmem=nvidia.com/gpumem"
                )
            if known not in _TARGETS:
                raise UsageError(
                    f"--map-resource: {own} cannot be read as {known!r}; map it to one of "
                    + ", ".join(_TARGETS)
                )
        self.other_nodes()

    def other_nodes(self) -> list[dict[str, object]]:
        """Node selector requirements, one or more of which hold on any node that does not share."""
        found: list[dict[str, object]] = []
        for text in self.share_node_selector.split(","):
            if not (match := _REQUIREMENT.fullmatch(text.strip())):
                raise UsageError(
                    f"--share-node-selector: {text!r} is neither key=value nor key!=value; write "
                    f"it as {MODE_LABEL}=share, and join several with commas"
                )
            operator = "NotIn" if match["sign"] == "=" else "In"
            found.append({"key": match["key"], "operator": operator, "values": [match["value"]]})
        return found

    def flags(self) -> list[str]:
        """As `gpubus serve` takes them."""
        return [
            f"--routing={self.routing}",
            f"--share-node-selector={self.share_node_selector}",
            *(f"--leave-scheduler={name}" for name in self.leave_schedulers),
            *(f"--map-resource={own}={known}" for own, known in self.resource_map.items()),
        ]

    @staticmethod
    def read_map(pairs: Iterable[str]) -> dict[str, str]:
        """The values of `--map-resource`."""
        found: dict[str, str] = {}
        for pair in pairs:
            own, _, known = map(str.strip, pair.partition("="))
            if found.setdefault(own, known) != known:
                raise UsageError(f"--map-resource: {own} is mapped twice; keep one")
        return found
