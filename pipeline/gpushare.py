"""gpushare's names, and its way of counting memory."""

from pipeline.events import Card
from pipeline.manifests import GpushareUnit

COUNT_RESOURCE = "aliyun.com/gpu-count"
PREFIX = "ALIYUN_COM_GPU_MEM_"
ALLOCATION_ANNOTATION = "scheduler.framework.gpushare.allocation"
"""Units by container index and card index. Where it is present, it overrides `IDX`."""

UNIT_MIB: dict[GpushareUnit, int] = {"GiB": 1024, "MiB": 1}


def card_units(card: Card, unit: GpushareUnit) -> int:
    """The card's total memory in units. With fewer, a kubelet could reject running pods."""
    return (card.memory_mib or 0) // UNIT_MIB[unit]


def units_for(memory_mib: int, unit: GpushareUnit) -> int:
    return -(-memory_mib // UNIT_MIB[unit])
