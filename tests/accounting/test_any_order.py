"""Crashes, restarts and outages in any order, against the true hours of each pod.

The judge knows nothing of the books. A pod is owed in full once a server that saw its end, or that
could list it, has had the bus for some seconds or was stopped in good order. No pod may cost more.
"""

import contextlib
import copy
import random
from dataclasses import dataclass

import pytest

from pipeline.accounts import KEY
from pipeline.errors import GpubusError
from pipeline.topics import Topic
from tests.support.manifests import decoded

HOUR = 3600
SETTLED_S = 6


@dataclass
class Life:
    start: float
    kubelet_off_s: int
    end: float = 1e9
    owed: bool = False
    slack_s: int = 1


class Run:
    def __init__(self, rig, rng):
        self.rig, self.rng = rig, rng
        self.lives = {}
        self.saw = {}
        """By each server that runs, the pods whose ends it has seen."""
        self.missed = {}
        """By each server whose watch is broken, the events since."""
        self.released = None
        """A standby of the released version."""
        self.filled_at = 0

    # Pods.

    def begin(self):
        if len(self.rig.running) < 8:
            name, off_s = f"p{len(self.lives)}", self.rng.choice([0, 0, -HOUR, HOUR])
            self.lives[name] = Life(self.rig.now, off_s)
            self.rig.bind(f"t/{name}", mem=2000, kubelet_off_s=off_s)
            for events in self.missed.values():
                events.append((name, copy.deepcopy(self.rig.running[name]), False))

    def end(self):
        if not self.rig.running:
            return
        name = self.rng.choice(sorted(self.rig.running))
        life, last = self.lives[name], copy.deepcopy(self.rig.running[name])
        life.end = self.rig.now
        life.slack_s += 5 * bool(self.missed)  # An end that is seen so little late may stand.
        if phase := self.rng.choice([None, None, "Succeeded", "Failed"]):
            self.rig.finish(name, phase, kubelet_off_s=life.kubelet_off_s)
        else:
            last["metadata"]["deletionTimestamp"] = self.rig.stamp()
            self.rig.end(name)
        for server, names in self.saw.items():
            if server in self.missed:
                self.missed[server].append((name, last, True))
            else:
                names.add(name)

    def collect(self):
        """Remove a finished pod, whose end somebody knows."""
        if names := [name for name in self.rig.finished if self.lives[name].owed]:
            del self.rig.finished[self.rng.choice(names)]

    # Servers.

    def any_server(self):
        return self.rng.choice(list(self.saw)) if self.saw else None

    async def boot(self):
        if len(self.saw) < 2:
            self.saw[await self.rig.boot()] = set()

    def elect(self):
        if not any(each.keeper.leading for each in self.saw):
            ready = [each for each in self.saw if each.keeper.restored.is_set()]
            if ready := [each for each in ready if each not in self.missed]:
                self.rng.choice(ready).keeper.take_over()

    def depose(self):
        for server in self.saw:
            server.keeper.leading = False

    def kill(self, server=None):
        if server := server or self.any_server():
            del self.saw[server]
            if self.missed.pop(server, None) is None:
                self.rig.servers.remove(server)

    async def terminate(self):
        if server := self.any_server():
            await server.keeper.stop()
            self.owe(() if self.rig.bus.down else self.saw[server])
            self.kill(server)

    def lose_watch(self):
        if (server := self.any_server()) and server not in self.missed:
            self.missed[server] = []
            self.rig.cut_off(server)

    def mend(self):
        if not self.missed:
            return
        events = self.missed.pop(server := self.rng.choice(list(self.missed)))
        if self.rng.random() < 0.5:
            self.rig.relist(server)
            return
        view = server.world.view
        for name, manifest, ended in events:
            if not ended:
                server.see(manifest)
            else:
                view.pod_ended(decoded(manifest))
                if "deletionTimestamp" in manifest["metadata"]:
                    self.saw[server].add(name)
            view.pod_breaks.mended(self.rig.clock(), listed=False)
        view.pod_breaks.mended(self.rig.clock(), listed=False)
        self.rig.servers.append(server)

    # The bus.

    def outage(self):
        self.rig.bus.down = True

    def recover(self):
        self.rig.bus.down = False
        for server in self.saw:
            server.world.tick(*server.world.agents["a"].everything())

    async def duplicate(self):
        if not self.rig.bus.down and (stored := self.rig.bus.accounts):
            await self.rig.bus.publish(Topic.ACCOUNTS, KEY, self.rng.choice(stored).value)

    # Time.

    async def wait(self, seconds):
        for passed in range(1, seconds + 1):
            self.rig.now += 1
            if passed <= SETTLED_S or passed % 600 == 0 or passed == seconds:
                await self.rounds()
        if seconds >= SETTLED_S and not self.rig.bus.down:
            for server, names in self.saw.items():
                self.owe(names if server in self.missed else [*names, *self.rig.finished])

    async def rounds(self):
        for server in self.rng.sample(list(self.saw), len(self.saw)):
            with contextlib.suppress(GpubusError):
                await server.round()
        if self.released and self.rig.now - self.filled_at >= 300 and not self.rig.bus.down:
            self.filled_at = self.rig.now
            await self.fill_in_as_released()

    async def fill_in_as_released(self):
        """It writes every five minutes, and dates an end by the list that lacks the pod."""
        server = self.released
        if server in self.rig.servers:
            await server.keeper.write(closing=False)
            if self.rng.random() < 0.3:
                self.rig.cut_off(server)
        elif self.rng.random() < 0.3:
            self.rig.relist(server)
            server.world.view.pod_breaks.doubt_since = None

    def owe(self, names):
        for name in names:
            self.lives[name].owed = True

    async def play(self, odds, steps):
        self.rig.now += 0.5  # The middle of a second, which is what a stamp is taken to mean.
        await self.boot()
        self.elect()
        await self.wait(SETTLED_S)
        for step in self.rng.choices(list(odds), list(odds.values()), k=steps):
            self.rig.now += 0.002  # No two things happen at once.
            if work := step():
                await work
            await self.wait(
                self.rng.choices([0, 1, 2, 7, 72, 1500, 9000], [4, 4, 3, 6, 4, 2, 1])[0]
            )
        self.recover()
        while self.missed:
            self.mend()
        await self.boot()
        await self.wait(SETTLED_S)
        self.elect()
        await self.wait(100)

    async def judge(self):
        now, rng = self.rig.now, self.rng
        server = next(each for each in self.saw if each.keeper.leading)
        for since, until in [(0, now), *(sorted(rng.sample(range(int(now)), 2)) for _ in "123")]:
            report = await self.rig.report(since, until, by=("pod",), server=server)
            billed = {item["pod"]: item["gpu_hours"] * 8 * HOUR for item in report.items}
            for name, life in self.lives.items():
                true_s = max(0, min(life.end, until) - max(life.start, since))
                surplus_s = billed.get(f"t/{name}", 0) - true_s
                assert surplus_s < life.slack_s, (name, life, since, until)
                if life.owed or life.end > now:
                    assert surplus_s > -1, (name, life, since, until)


@pytest.mark.parametrize("seed", [*range(7), 477])
async def test_no_hour_is_lost_or_doubled(rig, seed):
    run = Run(rig, random.Random(seed))
    odds = {run.begin: 8, run.end: 7, run.collect: 1, run.boot: 5, run.elect: 5, run.depose: 1}
    odds |= {run.kill: 2, run.terminate: 1, run.lose_watch: 2, run.mend: 3}
    await run.play(odds | {run.outage: 1, run.recover: 3, run.duplicate: 1}, 200)
    assert sum(life.owed for life in run.lives.values()) > 10
    await run.judge()


@pytest.mark.parametrize("seed", range(3))
async def test_a_released_standby_changes_no_hour(rig, seed):
    run = Run(rig, random.Random(seed))
    run.released = await rig.boot()
    run.released.world.view.bookkeeper = None
    await run.play({run.begin: 8, run.end: 7, run.outage: 1, run.recover: 3}, 120)
    await run.judge()
