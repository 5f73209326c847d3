"""A gang whose replacement cannot start gives up its cards, but only to a job that then starts."""

import pytest

from consumers.scheduler.eviction.stalled import STALLED_AFTER_S
from tests.support.operators import Operators, pytorch_job, template
from tests.support.site import job

NEARLY = int(STALLED_AFTER_S) - 60


def short_of_a_card(**options):
    """The gang runs on all four cards, and then loses the node b for good."""
    site = Operators(3, 1)
    site.create(pytorch_job("x", 3, template(priority=9, gpu=1, **options)))
    site.cluster.view.node_gone("b")
    site.lose(next(n for n in ("x-master-0", *(f"x-worker-{i}" for i in range(3))) if site.node_of(n) == "b"))  # fmt: skip
    return site


def test_its_cards_go_to_any_job_once_it_has_waited_and_it_then_waits_whole():
    site = short_of_a_card()
    site.submit(job("other", gpu=2))
    site.run(NEARLY, every=30)
    assert (site.nodes_of("x"), site.evicted) == ("aaa", [])
    site.run(150, every=5)
    assert (site.nodes_of("x"), site.nodes_of("other"), len(site.evicted)) == ("", "a", 3)


@pytest.mark.parametrize(
    "other", [[], job("other", gpu=4)], ids=["nobody waits", "it would not fit"]
)
def test_it_keeps_cards_that_nobody_could_use(other):
    site = short_of_a_card()
    site.submit(other)
    site.run(2 * NEARLY, every=30)
    assert (site.nodes_of("x"), site.evicted) == ("aaa", [])


def test_a_gang_that_is_whole_again_is_left_alone():
    site = short_of_a_card()
    site.run(2 * NEARLY, every=30)
    site.give("b", {})
    site.run(2)
    site.submit(job("other", gpu=2))
    site.run(120, every=5)
    assert (site.nodes_of("x"), site.evicted) == ("aaab", [])
