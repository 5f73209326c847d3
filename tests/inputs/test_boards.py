"""Links in node files."""

import pytest

from gpubus.inputs.boards import links_of
from pipeline.errors import UsageError
from pipeline.links import link_name
from tests.inputs.test_node_file import load
from tests.support.matrices import MACHINES


def links(tmp_path, *cards):
    (node,) = load(tmp_path, f"nodes: [{{name: a, gpus: [{', '.join(cards)}]}}]")
    return links_of(node.gpus)


def t4(fields=""):
    return f"{{model: T4, {fields}}}"


def test_eight_v100_are_a_dgx_1(tmp_path):
    assert links(tmp_path, *["{model: Tesla V100-SXM2-32GB}"] * 8) == MACHINES["DGX-1"]


FROM_CARD_0 = {
    "NVSwitches": (["{model: H100}"] * 3, ["NV18", "NV18"]),
    "two sockets": ([t4()] * 4, ["NODE", "SYS", "SYS"]),
    "two boards": ([t4(), "{model: H100}"], [None]),
    "an unknown model": (["{model: x, memory_mib: 1}"] * 2, [None]),
    "on one side": ([t4(), t4(), t4("nvlinks: {0: 12}")], [None, "NV12"]),
    "on both sides": ([t4("nvlinks: {'1': 2}"), t4("nvlinks: {0: 2}")], ["NV2"]),
    "NUMA alone": ([t4("numa: 0"), t4("numa: 0"), t4("numa: 1"), t4()], ["NODE", "SYS", None]),
    "none, for a model that has some": (["{model: H100, nvlinks: {}}", "{model: H100}"], [None]),
    "switches, pair by pair": (
        [t4(f"nvlinks: {dict.fromkeys(range(index), 18)}") for index in range(8)],
        ["NV18"] * 7,
    ),
}


@pytest.mark.parametrize(("cards", "want"), FROM_CARD_0.values(), ids=list(FROM_CARD_0))
def test_links(tmp_path, cards, want):
    first, *others = enumerate(links(tmp_path, *cards))
    assert [link_name(first, other) for other in others] == want


WRONG = {
    "to itself": ("nvlinks: {0: 1}", r"nodes\[0\]: gpus\[0\]: nvlinks names card 0; name another"),
    "to no card": ("nvlinks: {3: 1}", "names card 3; .* from 0 to 2"),
    "two counts": ("nvlinks: {2: 1}", "has 4 to card 0, which has 1 back"),
    "too many": ("nvlinks: {1: 33}", "come to 37, and a card has at most 36"),
    "a list": ("nvlinks: [1]", r"nvlinks: .*such as \{3: 12\}"),
    "a name for a count": ("nvlinks: {1: NV2}", r"nvlinks.*such as \{3: 12\}"),
    "a name for a card": ("nvlinks: {GPU1: 2}", r"nvlinks.*such as \{3: 12\}"),
    "no space": ("nvlinks: {1:2}", "1:2 needs a colon, a space"),
    "no count": ("nvlinks: {1}", "1 needs a colon"),
    "no space after numa": ("numa:0", "numa:0 needs a colon, a space"),
    "Linux's unknown": ("numa: -1", "numa: .*or leave it out"),
}


@pytest.mark.parametrize(("fields", "message"), WRONG.values(), ids=list(WRONG))
def test_wrong_links(tmp_path, fields, message):
    with pytest.raises(UsageError, match=message):
        links(tmp_path, t4(fields), t4(), t4("nvlinks: {0: 4}"))
