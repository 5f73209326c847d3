"""A gang's commit when the answer to its first Binding is lost. The test plays the API server."""

import asyncio

import pytest

from consumers.extender.gang_binder import GangBinder, Sender
from consumers.extender.wire import BindArgs
from consumers.state.ledger import Stage
from pipeline.assignment import ASSIGNMENT_ANNOTATION
from tests.support.manifests import waiter
from tests.support.world import World


@pytest.mark.parametrize("lands", [True, False])
async def test_the_rest_of_a_gang_share_the_fate_of_a_first_binding_in_doubt(lands):
    world, sent = World(), {}
    world.add_node("a", 100, 100)
    members = [waiter(name, gang="g", size=2, gpu=1) for name in ("g0", "g1")]
    for manifest in members * 2:
        world.filter(manifest)

    async def try_out(args, assignment):
        return ""

    async def send(args, assignment, more, term):
        sent[args.name] = {ASSIGNMENT_ANNOTATION: assignment.to_json(), **more}
        return "no answer" if more else ""

    binder = GangBinder(world.view, world.scheduler, Sender(lambda: 0, try_out, send))
    plan = world.scheduler.plans.of("uid-g0")
    first, second = (
        asyncio.create_task(binder.wait(plan, BindArgs("default", name, f"uid-{name}", "a"), bool))
        for name in ("g0", "g1")
    )
    assert await first == "no answer"
    assert world.filter(waiter("rival", priority=10, gpu=1)).passed == []
    assert list(sent) == ["g0"]
    if lands:
        world.update("g0", metadata={"annotations": sent["g0"]}, spec={"nodeName": "a"})
    else:
        world.view.release("uid-g0", Stage.BINDING)
    assert (await second == "", "g1" in sent) == (lands, lands)
    assert world.due() == ([] if lands else ["rival"])
