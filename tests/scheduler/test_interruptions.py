"""An eviction is refused or lost, or the cluster changes while a search is paused."""

import pytest

from consumers.placement.evaluation import no_earmarks
from consumers.placement.trial import Trial
from consumers.scheduler.actions import Evict
from tests.support.site import Site, job


def about_to_evict():
    """A site whose scheduler has just asked for the eviction of `low`, and has no answer yet."""
    site = Site(1)
    site.submit(job("low", gpu=1))
    site.apply(*job("high", priority=10, gpu=1))
    site.cluster.reason("high")
    [action] = [each for each in site.scheduler.step(site.view.now) if isinstance(each, Evict)]
    return site, action


def test_a_job_whose_eviction_was_refused_once_evicts_within_a_minute():
    site, action = about_to_evict()
    now, evict = site.view.now, site.cluster._evict
    site.scheduler.step(now)
    site.cluster.advance(now := now + 0.5)
    site.view.stopping.pass_over("low", now + 30)
    site.scheduler.done(action, now, failed=True)

    def slowly(action):
        """The server steps on while a call is out."""
        site.scheduler.step(site.view.now)
        return evict(action)

    site.cluster._evict = slowly
    site.run(60)
    assert (site.evicted, site.nodes_of("high")) == (["low"], "a")


def test_an_eviction_that_was_never_sent_is_asked_for_again():
    site, _ = about_to_evict()
    site.scheduler.abandon(site.view.now)
    site.run(10)
    assert (site.evicted, site.nodes_of("high")) == (["low"], "a")


@pytest.mark.parametrize("owner", ["DaemonSet", "Node", "ReplicaSet"])
def test_a_pod_that_belongs_to_its_node_stays_though_kube_scheduler_proposes_it(owner):
    site = Site(1)
    [system] = job("system", spec={"nodeName": "a"})
    reference = {
        "apiVersion": "apps/v1",
        "kind": owner,
        "name": "o",
        "uid": "o",
        "controller": True,
    }
    system["metadata"]["ownerReferences"] = [reference]
    if owner == "Node":
        system["metadata"]["annotations"]["kubernetes.io/config.mirror"] = "x"
    site.submit([system], job("other", spec={"nodeName": "a"}))
    passing = site.cluster.stock.passing
    site.cluster.stock.passing = lambda pod: [] if site.view.resident("system") else passing(pod)
    site.submit(job("high", priority=10, gpu=1))
    site.scheduler.queue.proposed(site.view.unbound["high"], {"a": ["system"]})
    site.run(70)
    assert site.evicted == ["system"] * (owner == "ReplicaSet")


def test_a_paused_search_passes_over_a_node_that_has_left_meanwhile():
    site = Site(1, 1, 1)
    site.apply(*job("p", gpu=1))
    evaluation, pod = site.scheduler.evaluation, site.view.unbound["p"]
    rows = evaluation.rows("abc")
    names = Trial(evaluation, [pod], lambda _: rows, no_earmarks, None)._best_first(pod)
    assert next(names) == "a"
    site.view.node_gone("b")
    evaluation.index.catch_up()
    assert list(names) == ["c"]


def test_a_replacement_that_another_scheduler_puts_back_is_not_evicted_again_and_again():
    site = Site(1)
    site.recreated.add("web")
    site.submit(job("web", port=80, spec={"nodeName": "a"}))
    site.submit(job("high", priority=10, gpu=1, port=80))
    for _ in range(10):
        in_the_way = [uid for uid in site.view.residents.all if uid != "high"]
        site.scheduler.queue.proposed(site.view.unbound["high"], {"a": in_the_way})
        site.run(20)
    assert site.evicted == ["web"]
