"""Sizes and boards of well-known cards, for simulated nodes only. Real agents ask the driver."""

from typing import NamedTuple

CUBE_MESH = -1


class Model(NamedTuple):
    memory_mib: int
    reserved_mib: int = 0
    board: int = 0
    """The number of links that each card has to the NVSwitches, or the DGX-1's `CUBE_MESH`. A
    PCIe card has 0."""


# The H100's sizes were read from a card, and the T4's reserve is a typical one. The others
# are nominal, with no reserve.
_MODELS = {
    ("Tesla T4", "T4"): Model(15360, 450),
    ("Tesla P100-PCIE-16GB", "P100"): Model(16384),
    ("Tesla V100-SXM2-16GB", "V100M16"): Model(16384, board=CUBE_MESH),
    ("Tesla V100-SXM2-32GB", "V100M32"): Model(32768, board=CUBE_MESH),
    ("NVIDIA A10", "A10"): Model(23028),
    ("NVIDIA A10G", "A10G"): Model(23028),
    ("NVIDIA A30", "A30"): Model(24576),
    ("NVIDIA L4", "L4"): Model(23034),
    ("NVIDIA L40S", "L40S"): Model(46068),
    ("NVIDIA A100-SXM4-40GB",): Model(40960, board=12),
    ("NVIDIA A100-PCIE-40GB",): Model(40960),
    ("NVIDIA A100-SXM4-80GB",): Model(81920, board=12),
    ("NVIDIA A100 80GB PCIe",): Model(81920),
    ("NVIDIA H100 80GB HBM3", "H100"): Model(81559, 480, board=18),
    ("NVIDIA H200", "H200"): Model(143771, board=18),
    # The openb trace does not disclose these two models, and asks for fractions of them only.
    # They get the board on which the choice matters most.
    ("G2", "G3"): Model(32768, board=CUBE_MESH),
}
_BY_NAME = {name.lower(): model for names, model in _MODELS.items() for name in names}
KNOWN_MODELS = tuple(name for names in _MODELS for name in names)


def known_size(name: str) -> Model | None:
    return _BY_NAME.get(name.strip().lower())
