"""A gang that a drain or a fault evicts is not passed in the moment before its new pods exist."""

import msgspec
import pytest

from consumers.scheduler.actions import Annotate, Evict
from pipeline.evictions import Cause
from pipeline.gangs import EVICTION_ANNOTATION, GangEviction
from tests.support.operators import Operators, leader_worker_set, pytorch_job, template

CARD = template(gpu=1)
KINDS = {
    "all at once": lambda name: pytorch_job(name, 3, CARD),
    "the leader first": lambda name: leader_worker_set(name, 1, 4, CARD, ready=True),
}


def evicted(make, cause):
    """The pods of `old` are gone, and its operator has not yet seen that. `young` waits."""
    site = Operators(4)
    site.create(make("old"), make("young"))
    uids = [uid for uid, pod in site.view.pods.items() if pod.node]
    marks = {uid: msgspec.json.encode(GangEviction(cause, "", (uid,))).decode() for uid in uids}
    notes = [Annotate(uid, "", {EVICTION_ANNOTATION: text}) for uid, text in marks.items()]
    site.cluster._perform(Evict(uids, cause, "", claims=notes))
    return site, site.objects.pop("old")


@pytest.mark.parametrize("cause", [Cause.FAULT, Cause.DRAIN])
@pytest.mark.parametrize("make", KINDS.values(), ids=list(KINDS))
def test_it_starts_again_before_a_younger_job(make, cause):
    site, old = evicted(make, cause)
    site.run(8)
    site.objects["old"] = old
    site.run(4)
    assert (site.nodes_of("old"), site.nodes_of("young"), site.held()) == ("aaaa", "", "")


@pytest.mark.parametrize(("cause", "seconds"), [(Cause.FAULT, 45), (Cause.PRIORITY, 3)])
def test_the_room_is_not_kept_for_long_nor_after_a_preemption(cause, seconds):
    site, _ = evicted(KINDS["all at once"], cause)
    site.run(seconds)
    assert (site.nodes_of("young"), site.held()) == ("aaaa", "")
