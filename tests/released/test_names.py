"""Every module, function, class, argument and flag of a release is still there."""

import re
from pathlib import Path

import pytest

from tests.released.names import accepts, find, flags, shape

LISTS = sorted((Path(__file__).parents[1] / "fixtures").glob("names-*.txt"))


def broken(lines):
    offered = set(flags())
    for line in lines:
        if line.startswith("$"):
            yield from [f"{line} is gone"] if line not in offered else []
            continue
        module, name, old = re.fullmatch(r"([\w.]+):?([\w.]*)(.*)", line).groups()
        try:
            new = shape(find(module, name))
        except (ImportError, AttributeError):
            yield f"{line} is gone"
        else:
            yield from [] if accepts(new, old) else [f"{line} now takes {new}"]


@pytest.mark.parametrize("listing", LISTS, ids=lambda path: path.stem)
def test_what_was_released_is_still_offered(listing):
    assert list(broken(listing.read_text().splitlines())) == []


def test_a_name_that_is_gone_or_changed_is_noticed():
    lines = ["pipeline.nothing", "pipeline.host:nothing", "pipeline.host:host_need(other)", "$ gpubus top --nothing"]  # fmt: skip
    assert len(list(broken(lines))) == len(lines)


SHAPES = {
    "an optional argument may be added": ("(a b= .c=)", "(a)", True),
    "a required one may become optional": ("(a=)", "(a)", True),
    "a keyword may become positional too": ("(a b)", "(a .b)", True),
    "a required one may not be added": ("(a .b)", "(a)", False),
    "an optional one may not become required": ("(a)", "(a=)", False),
    "none may go": ("(a)", "(a .b=)", False),
    "none may move": ("(b= a=)", "(a= b=)", False),
    "none may become a keyword": ("(.a)", "(a)", False),
    "a named tuple may not grow": ("[a b=]", "[a]", False),
}


@pytest.mark.parametrize(("new", "old", "want"), SHAPES.values(), ids=list(SHAPES))
def test_which_changes_keep_callers_working(new, old, want):
    assert accepts(new, old) is want


def test_an_old_path_gives_the_very_same_module():
    assert find("gpubus.grid", "") is find("gpubus.render.grid", "")
    assert find("consumers.warden", "").__spec__.name == "consumers.controllers.drift"
