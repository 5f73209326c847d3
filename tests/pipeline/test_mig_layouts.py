"""The layouts that the placement rules allow."""

from collections import Counter

import pytest

from gpubus.inputs.mig_tables import A30, A100_40, A100_80, H100, H200, mig_table
from pipeline.mig import MigSlot, open_starts, profile_named
from tests.support.layouts import full_layouts


def without(table, *names):
    return tuple(p for p in table if "+me" not in p.name and p.name not in names)


COUNTS = {
    "the five classic profiles": (without(H100, "1g.20gb"), 19, 14),
    "with the double-memory 1g": (without(H100), 78, 38),
    "an A30": (without(A30), 5, 4),
}


@pytest.mark.parametrize(("table", "layouts", "mixes"), COUNTS.values(), ids=list(COUNTS))
def test_counts(table, layouts, mixes):
    found = list(full_layouts(table))
    distinct = {frozenset(Counter(slot.profile for slot in layout).items()) for layout in found}
    assert (len(found), len(set(found)), len(distinct)) == (layouts, layouts, mixes)


def test_a_name_does_not_fix_a_shape():
    assert [profile_named(t, "1g.10gb").memory_slices for t in (A100_40, A100_80)] == [2, 1]


def test_a_profiles_own_limit_holds_where_slices_are_free():
    media = profile_named(H100, "1g.10gb+me")
    assert open_starts(H100, [MigSlot("1g.10gb", 0)], media) == [1, 2, 3, 4, 5, 6]
    assert open_starts(H100, [MigSlot("1g.10gb+me", 0)], media) == []


def test_an_instance_of_an_unknown_profile_leaves_no_room():
    assert open_starts(H100, [MigSlot("9g.1gb", 0)], H100[0]) == []


def test_models():
    models = ("NVIDIA A30", "NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe", "h200", "RTX A3000")
    assert [mig_table(model) for model in models] == [A30, A100_40, A100_80, H200, ()]
