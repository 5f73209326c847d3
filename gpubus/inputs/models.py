"""Sizes and boards of well-known cards, for simulated nodes only. Real agents ask the driver."""

from typing import NamedTuple


class Size(NamedTuple):
    memory_mib: int
    reserved_mib: int = 0


# The H100's figures were read from a card, and the T4's reserve is a typical one. The others
# are nominal, with no reserve.
_MODELS = {
    ("Tesla T4", "T4"): Size(15360, 450),
    ("Tesla P100-PCIE-16GB", "P100"): Size(16384),
    ("Tesla V100-SXM2-16GB", "V100M16"): Size(16384),
    ("Tesla V100-SXM2-32GB", "V100M32"): Size(32768),
    ("NVIDIA A10", "A10"): Size(23028),
    ("NVIDIA A10G", "A10G"): Size(23028),
    ("NVIDIA A30", "A30"): Size(24576),
    ("NVIDIA L4", "L4"): Size(23034),
    ("NVIDIA L40S", "L40S"): Size(46068),
    ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"): Size(40960),
    ("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"): Size(81920),
    ("NVIDIA H100 80GB HBM3", "H100"): Size(81559, 480),
    ("NVIDIA H200", "H200"): Size(143771),
    # The openb trace does not disclose these two models, and asks for fractions of them only.
    ("G2", "G3"): Size(32768),
}
_SIZES = {name.lower(): size for names, size in _MODELS.items() for name in names}
KNOWN_MODELS = tuple(name for names in _MODELS for name in names)

# A board is the number of links that each card has to the NVSwitches, or the DGX-1's mesh. The
# other known models are PCIe cards. G2 and G3 get the board on which the choice matters most.
CUBE_MESH = -1
_NVLINKED = {
    ("Tesla V100-SXM2-16GB", "V100M16", "Tesla V100-SXM2-32GB", "V100M32", "G2", "G3"): CUBE_MESH,
    ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB"): 12,
    ("NVIDIA H100 80GB HBM3", "H100", "NVIDIA H200", "H200"): 18,
}
_BOARDS = dict.fromkeys(_SIZES, 0) | {
    name.lower(): board for names, board in _NVLINKED.items() for name in names
}


def board_of(model: str) -> int | None:
    return _BOARDS.get(model.strip().lower())


def known_size(model: str) -> Size | None:
    return _SIZES.get(model.strip().lower())
