"""How a pod is kept from the memory of its neighbours."""

from enum import StrEnum

CONTEXT_MIB = 512
"""About one CUDA context. A card's pods may lack so much of their shares while as much is free."""


class Protection(StrEnum):
    MIG = "mig"
    DRIVER = "driver"
    MPS = "mps"
    EVICTION = "eviction"
    NONE = "none"
