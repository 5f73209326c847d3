"""Shares NVIDIA GPUs between Kubernetes pods. docs/python.md describes the names below."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

_LIBRARY = str(Path(__file__).parent.with_name("gpubus_lib"))
"""Where a wheel has `agents`, `consumers` and `pipeline`, whose names other packages use too."""

sys.path.insert(0, _LIBRARY)
try:
    importlib.import_module("pipeline")
    importlib.import_module("consumers")
finally:
    sys.path.remove(_LIBRARY)

if TYPE_CHECKING:
    from gpubus.api import *  # noqa: F403

__all__ = [  # noqa: F405
    "Assignment",
    "ClusterSnapshot",
    "Decision",
    "DriftItem",
    "GpuItem",
    "GpuRequest",
    "GpuSnapshot",
    "GpubusError",
    "Heartbeat",
    "KafkaBus",
    "KafkaSettings",
    "Listing",
    "Move",
    "NodeItem",
    "PartitioningState",
    "PlannedPod",
    "Pod",
    "PodGpu",
    "PodItem",
    "PodResourcesSnapshot",
    "Policy",
    "ServerClient",
    "ServerSettings",
    "UsageSnapshot",
    "decode",
    "read_assignment",
    "read_request",
    "serve",
]


def __getattr__(name: str) -> object:
    """The API is loaded on first use, so that the command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'gpubus' has no attribute {name!r}")
    return getattr(importlib.import_module("gpubus.api"), name)
