"""Real machines, as `nvidia-smi topo -m` shows them. `NV2/PIX` also gives the PCIe distance."""

from pipeline.events import Links
from pipeline.links import PCIE_NAMES

DISTANCES = {name: distance for distance, name in PCIE_NAMES.items()}


def machine(text, numa=None, *, switch_links=0):
    rows = [line.split() for line in text.strip().splitlines()]
    cards = []
    for index, cells in enumerate(rows):
        nvlinks = tuple(int(cell[2]) if cell.startswith("NV") else 0 for cell in cells)
        cards.append(
            Links(
                numa=numa[index] if numa else None,
                switch_links=switch_links,
                nvlinks=nvlinks if any(nvlinks) else (),
                pcie=tuple(DISTANCES.get(cell.rpartition("/")[2]) for cell in cells),
            )
        )
    return cards


def far_apart(numa, switch_links=0):
    cards = range(len(numa))
    text = "\n".join(" ".join("X" if one == other else "SYS" for other in cards) for one in cards)
    return machine(text, numa, switch_links=switch_links)


DGX_1_TEXT = """
    X        NV1/PIX  NV1/PHB  NV2/PHB  NV2/SYS  SYS      SYS      SYS
    NV1/PIX  X        NV2/PHB  NV1/PHB  SYS      NV2/SYS  SYS      SYS
    NV1/PHB  NV2/PHB  X        NV2/PIX  SYS      SYS      NV1/SYS  SYS
    NV2/PHB  NV1/PHB  NV2/PIX  X        SYS      SYS      SYS      NV1/SYS
    NV2/SYS  SYS      SYS      SYS      X        NV1/PIX  NV1/PHB  NV2/PHB
    SYS      NV2/SYS  SYS      SYS      NV1/PIX  X        NV2/PHB  NV1/PHB
    SYS      SYS      NV1/SYS  SYS      NV1/PHB  NV2/PHB  X        NV2/PIX
    SYS      SYS      SYS      NV1/SYS  NV2/PHB  NV1/PHB  NV2/PIX  X
"""
HALVES = [0] * 4 + [1] * 4
MACHINES = {
    "DGX-1": machine(DGX_1_TEXT, HALVES),
    "4 RTX 8000 with bridges": machine("""
        X        NODE     SYS      NV2/SYS
        NODE     X        NV2/SYS  SYS
        SYS      NV2/SYS  X        NODE
        NV2/SYS  SYS      NODE     X
    """),
    "4 on PCIe": machine(
        """
        X    PXB  SYS  SYS
        PXB  X    SYS  SYS
        SYS  SYS  X    PIX
        SYS  SYS  PIX  X
        """,
        [0, 0, 1, 1],
    ),
    "8 RTX 4090": far_apart(HALVES),
    "HGX H100": far_apart(HALVES, switch_links=18),
    "4 H100": far_apart([3, 1, 7, 5], switch_links=6),
    "16 behind switches": far_apart([0] * 8 + [1] * 8, switch_links=6),
}
