"""`-o yaml` prints what PyYAML's own dump would."""

from datetime import UTC, date, datetime

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from gpubus.render.yaml_text import yaml_text

LOOKALIKES = ["", "no", "null", "1", "1.0", "0x1", "~", "2026-01-01", "a: b", "a\nb", "é " * 60]
TEXT = st.sampled_from(LOOKALIKES) | st.text()
SCALARS = TEXT | st.none() | st.booleans() | st.integers() | st.floats()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


@given(VALUES)
@example([datetime(2026, 1, 2, tzinfo=UTC), date(2026, 1, 2)])
@example([1, True, 1.0, "1", 0, False, 0.0, -0.0, (), ("a",), {}, {1: 2}])
def test_it_is_the_same_text(value):
    assert yaml_text({"items": value}) == msgspec.yaml.encode({"items": value}).decode()
