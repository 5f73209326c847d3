"""The reason that `gpubus queue` gives is the present one, not that of a pod's last refusal."""

from consumers.explain.queue import QueueReport
from consumers.state.refusals import Refusal
from tests.placement.test_gangs import cluster
from tests.support.gangs import commit, gather, members


def test_a_gang_whose_last_member_has_come_no_longer_lacks_members():
    world, other = cluster(nodes=2), members("other", 3, gpu=1)
    gather(world, other)
    commit(world, other)
    told = gather(world, members("g", 2, gpu=1))
    assert told == [{Refusal.GANG_INCOMPLETE}, {Refusal.GANG_ROOM}]
    ((_, item),) = QueueReport(world.view, world.placer, world.now).items()
    assert (item.state, item.reason) == ("waiting", Refusal.GANG_ROOM)
