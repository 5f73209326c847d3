"""Binds that are slow or go wrong. The test plays the API server's answers."""

import asyncio
import json
import time

import pytest

from consumers.extender import binder as module
from consumers.extender.binder import Binder
from consumers.extender.wire import BindArgs
from consumers.metrics import Metrics
from consumers.state.ledger import Stage
from pipeline.kube.client import ApiError
from tests.support.manifests import decoded, waiter
from tests.support.servers import until
from tests.support.world import World


class Rig:
    def __init__(self):
        self.world, self.sent, self.failing = World(), [], set()
        self.world.add_node("a", *[100] * 4)
        self.open = asyncio.Event()
        self.open.set()
        self.binder = Binder(self.world.view, self.world.scheduler, self, Metrics(self.world.view), 0.01)  # fmt: skip

    async def call(self, method, path, body=None, *, params=(), **_):
        await self.open.wait()
        if path.endswith("/binding") and "dryRun" not in params:
            if body["metadata"]["name"] in self.failing:
                raise ApiError("forbidden", 403)
            self.sent.append(body["metadata"])

    async def read_pod(self, namespace, name, uid):
        return decoded(self.world.manifests[name])

    def offer(self, name, **options):
        manifest = waiter(name, **options)
        manifest["metadata"]["resourceVersion"] = "1"
        self.world.filter(manifest)

    def bind(self, name, hung_up=bool):
        args = BindArgs("default", name, f"uid-{name}", "a")
        return asyncio.create_task(self.binder.bind(args, hung_up))

    def stages(self):
        return [charge.stage for charge in self.world.view.ledger.on("a")]


@pytest.fixture
async def rig():
    rig = Rig()
    rig.world.now = time.monotonic()  # The binder reads the real clock.
    yield rig
    rig.binder.close()


async def settled(rig):
    async def nothing_charged():
        return rig.stages() == []

    await until(nothing_charged)


@pytest.mark.parametrize("mishap", ["exception", "cancelled"])
async def test_a_bind_that_is_cut_short_in_any_way_frees_its_charge(rig, mishap):
    rig.offer("p", gpu=1)
    if mishap == "exception":
        rig.binder.annotators.append(lambda *_: 1 / 0)
    rig.open.clear()
    task = rig.bind("p")
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert rig.stages() == [Stage.BINDING]
    rig.open.set()
    await settled(rig)


async def test_binds_beyond_the_bound_are_refused_before_they_are_charged(rig, monkeypatch):
    monkeypatch.setattr(module, "_SLOT_WAIT_S", 0.01)
    rig.open.clear()
    for number in range(60):
        rig.offer(f"p{number}", mem=1)
    tasks = [rig.bind(f"p{number}") for number in range(60)]
    assert set(await asyncio.gather(*tasks[48:])) == {"too many binds are in flight"}
    assert rig.stages().count(Stage.BINDING) == 48
    rig.open.set()
    assert set(await asyncio.gather(*tasks[:48])) == {""}


def gang(rig):
    for name in "pqr":
        rig.offer(name, gang="g", size=3, gpu=1)


async def test_members_wait_for_the_last_and_the_first_binding_carries_the_plan(rig):
    gang(rig)
    gave_up = rig.bind("p", hung_up=lambda: True)
    assert "gave up" in await gave_up
    tasks = [rig.bind("q"), rig.bind("r")]
    await asyncio.sleep(0.25)
    assert rig.sent == []
    assert await asyncio.gather(*tasks, rig.bind("p")) == ["", "", ""]
    plans = [each["annotations"].get("gpubus.io/gang-plan") for each in rig.sent]
    assert (json.loads(plans[0]), plans[1:]) == ({f"uid-{n}": "a" for n in "pqr"}, [None, None])


@pytest.mark.parametrize("mishap", ["first Binding refused", "no longer leader", "stopping"])
async def test_a_gang_that_cannot_begin_binds_nobody_and_frees_its_room(rig, mishap):
    gang(rig)
    rig.failing = {"p"}
    if mishap == "no longer leader":
        rig.binder.term = lambda: None
    tasks = [rig.bind(name) for name in ("pq" if mishap == "stopping" else "pqr")]
    if mishap == "stopping":
        await asyncio.sleep(0.01)
        await rig.binder.finish()
    assert all(await asyncio.gather(*tasks))
    assert (rig.sent, rig.stages()) == ([], [])
