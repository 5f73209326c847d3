"""`why` for a rolling update that cannot go on."""

import pytest

from gpubus.render.why import draw_answer
from tests.explain.test_remedies import owned
from tests.explain.test_teams import drawn
from tests.explain.test_whole_model import asked_why
from tests.support.quotas import team
from tests.support.site import Site, job


def replica(name, revision, **options):
    labels = {"pod-template-hash": revision}
    return owned(job(name, labels=labels, **options), f"ReplicaSet/llm-{revision}")


async def updating(site, **options):
    new = replica("new", "b", **options)
    site.submit(replica("old0", "a", gpu=1), replica("old1", "a", gpu=1), new)
    return await asked_why(site, new[0])


@pytest.mark.parametrize("cards", [1, 2])
@pytest.mark.parametrize("limited", [True, False], ids=["at the limit", "a full cluster"])
async def test_it_names_max_unavailable_and_that_starts_it(limited, cards):
    site = Site(8 if limited else 2)
    site.apply(*[team("default", limit={"*": 2})] * limited)
    answer = await updating(site, gpu=cards)
    text = " ".join(drawn(draw_answer, answer))
    assert (
        f"1. Raise the Deployment's spec.strategy.rollingUpdate.maxUnavailable by {cards}" in text
    )
    assert "or wait" not in text
    site.end(*["old1", "old0"][:cards])
    assert site.nodes_of("new") == "a"


async def test_it_is_not_named_if_the_old_pods_are_not_what_is_in_the_way():
    answer = await updating(Site(2), gpu=4)
    assert "maxUnavailable" not in " ".join(drawn(draw_answer, answer))


async def test_it_is_named_at_a_parents_limit_too():
    site = Site(8)
    site.apply(team("lab", "none", limit={"*": 3}), team("default", parent="lab"), team("b", parent="lab"))  # fmt: skip
    site.submit(job("b/other", gpu=1))
    assert (await updating(site, gpu=1)).remedies[0].steps[0].kind == "max-unavailable"
