"""Which GPU pods are gpubus's, and what the webhook does to them. It has no I/O and no clock."""

from pipeline.routing.resources import BOOKED_RESOURCES
from pipeline.routing.settings import CPU_TAINT, MODE_LABEL, ROUTING_LABEL, Routing, RoutingSettings
from pipeline.routing.verdict import Review, review

__all__ = [
    "BOOKED_RESOURCES",
    "CPU_TAINT",
    "MODE_LABEL",
    "ROUTING_LABEL",
    "Review",
    "Routing",
    "RoutingSettings",
    "review",
]
