"""What `/v1/free` returns. A public format: see docs/api.md.

The command reads it, so it imports nothing of the server.
"""

from msgspec import Struct


class FreeModel(Struct, kw_only=True):
    """One model's cards. The counts from `whole` to `closed` add up to `cards`."""

    model: str
    cards: int = 0
    whole: int = 0
    """Empty, so a pod can have each to itself."""
    partly_free: int = 0
    """With room for another share."""
    mig: int = 0
    """In MIG mode, and with room for another instance. They are never whole cards."""
    full: int = 0
    held: int = 0
    """With no pod, but promised to a job that waits or is being placed."""
    held_on: dict[str, list[int]] = {}
    """By node, the cards of which any part is promised. None are named where the kubelet picks."""
    faulty: int = 0
    cordoned: int = 0
    closed: int = 0
    """On a node that takes no GPU pod, or that has no CPU, memory or place for one left."""
    most_on_one_node: int = 0
    """Of the whole cards."""
    tainted: int = 0
    """The whole cards for which a pod needs a toleration other than that of `nvidia.com/gpu`."""
    largest_share_mib: int = 0
    """The most memory that is free on one card that can be shared."""
    mig_room: dict[str, int] = {}
    """By profile, how many instances would fit if no other profile were asked for."""
    plugin_devices: int = 0
    """The free devices of another plugin that has divided its cards, as by time-slicing."""
