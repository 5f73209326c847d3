"""A stopping pod counts for its team until its grace period is well over."""

from consumers.state.view import View
from pipeline.bus.base import Batch
from tests.support.manifests import decoded, waiter


def test_also_for_a_new_server_that_lists_it_before_its_first_tick():
    view, manifest = View(), waiter("p", gpu=1, spec={"nodeName": "a"})
    manifest["metadata"]["deletionTimestamp"] = "2027-01-15T08:00:00Z"
    view.pod_seen(decoded(manifest), now=5000)
    for now, overdue in ((5001, set()), (5059, set()), (5061, {"uid-p"})):
        view.fold(Batch([], frozenset({0}), replayed=True), now=now, wall_ms=0)
        assert (view.stopping.lost, view.stopping.stuck) == (overdue, overdue)
