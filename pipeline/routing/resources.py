"""The resources that gpubus books, by name.

kube-scheduler can ignore a whole group or exact names, but no prefix. The groups have other things
in them, such as the network card `nvidia.com/hostdev`, so every size has to be spelt out.
"""

from pipeline.manifests import ARENA_CORES, MIG_PREFIX, RESOURCES
from pipeline.request import CLAIMED_GPUS

_MIG_SIZES_GB = {
    1: (5, 6, 10, 11, 12, 16, 18, 20, 22, 23, 24, 33, 34, 35, 36, 45, 46, 47, 48, 67, 68, 70, 72),
    2: (10, 12, 16, 20, 22, 24, 32, 33, 35, 36, 45, 46, 47, 48, 67, 68, 70, 72),
    3: (20, 39, 40, 47, 48, 69, 70, 71, 72, 90, 93, 95, 96, 135, 139, 140, 144),
    4: (20, 24, 39, 40, 47, 48, 69, 70, 71, 72, 90, 93, 95, 96, 135, 139, 140, 144),
    7: (40, 79, 80, 94, 96, 140, 141, 144, 180, 186, 189, 192, 269, 270, 278, 279, 288),
}
"""By compute slices: those of the A30 to the B300, and what drivers have rounded them to."""
_MEDIA = [f"1g.{size}gb.me" for size in _MIG_SIZES_GB[1]] + ["2g.12gb.me"]
_RTX = [
    *(p + kind for p in ("1g.16gb", "1g.24gb", "2g.48gb") for kind in (".gfx", ".me.all", "-me")),
    "2g.32gb.gfx",
    "4g.96gb.gfx",
]
_PLAIN = [f"{slices}g.{size}gb" for slices, sizes in _MIG_SIZES_GB.items() for size in sizes]

BOOKED_RESOURCES = (
    *RESOURCES,
    ARENA_CORES,
    CLAIMED_GPUS,
    *(MIG_PREFIX + profile for profile in (*_PLAIN, *_MEDIA, *_RTX)),
    *(f"nvidia.com/gpu-{size}gb" for size in range(1, 289)),
)
