"""The one definition of "fits": of a node, a card, a pod's containers and MIG instances."""

from consumers.placement.fit.node import Containers, fit

__all__ = ["Containers", "fit"]
