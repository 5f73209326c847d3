"""One campaign: calm, rounds of faults with a recovery after each, a long spell, and a drain."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.chaos.auditor import Auditor
from benchmarks.chaos.bill import Differences, Stored
from benchmarks.chaos.cluster import CARDS_A_NODE, Cluster, Fleet, Server
from benchmarks.chaos.faults.scene import Scene, once
from benchmarks.chaos.jobs import PreemptedJobs
from benchmarks.chaos.large import LargePreemptions
from benchmarks.chaos.member import HANG_S, eventually
from benchmarks.chaos.memory import Growth, Sample
from benchmarks.chaos.owner import Owner
from benchmarks.chaos.plan import Round, catalogue, plan
from benchmarks.chaos.report import Report
from benchmarks.chaos.settings import Settings
from benchmarks.chaos.teams import BUDGETS, QUOTAS, TEAMS, TREE
from benchmarks.chaos.watch import ALL_PODS, follow_pods, read_json
from benchmarks.chaos.workload import Workload
from pipeline.bus.kafka import KafkaBus
from pipeline.errors import GpubusError
from pipeline.kube.client import KubeClient
from pipeline.tasks import until_first

log = logging.getLogger(__name__)

_SETTLE_S = 12
"""A server remembers a stopped pod for 10 s, and the leader stores its accounts as often."""


async def run_campaign(settings: Settings, folder: Path) -> Report:
    """Each process logs to `folder`. None outlives this call."""
    async with contextlib.AsyncExitStack() as stack:
        cluster = Cluster(settings, folder, stack)
        await cluster.start()
        await stack.enter_async_context(_serving(cluster))
        await cluster.connect()
        nodes, budgets, plain, elastic, tree = [
            (await read_json(cluster.audit_client, path))["items"]
            for path in ("/api/v1/nodes", BUDGETS, *QUOTAS, TREE)
        ]
        auditor = Auditor(nodes, budgets, plain + elastic + tree)
        version = (await read_json(cluster.audit_client, ALL_PODS))["metadata"]["resourceVersion"]
        owners = await stack.enter_async_context(KubeClient.connect(cluster.plane.kubeconfig))
        workload = Workload(
            Owner(owners),
            auditor,
            settings.seed,
            settings.pods_per_s,
            settings.nodes * CARDS_A_NODE,
            settings.largest_gang,
        )
        campaign = _Campaign(Scene(settings, cluster, auditor), workload)
        try:
            await until_first(
                campaign.run(),
                campaign.observe(),
                workload.run(),
                campaign.large.run(),
                campaign.jobs.run(),
                follow_pods(cluster.audit_client, auditor, version),
            )
        except GpubusError as error:
            campaign.report.scene.mishaps.append(f"the campaign ended early: {error}")
        return campaign.report


@contextlib.asynccontextmanager
async def _serving(cluster: Cluster) -> AsyncIterator[None]:
    task = asyncio.create_task(cluster.service.run())
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


class _Campaign:
    def __init__(self, scene: Scene, workload: Workload) -> None:
        self.report = Report(scene, workload)
        self._scene = scene
        self._workload = workload
        self._ends_at = time.monotonic() + 60 * scene.settings.minutes
        self._faults = {kind: run for lane in catalogue().values() for kind, run in lane.items()}
        self.large = LargePreemptions(scene, workload.owner, lambda: workload.arriving)
        self.jobs = PreemptedJobs(scene, workload.owner, lambda: workload.arriving)
        self.report.given_up = self.large.given_up
        self._followed: dict[str, tuple[Server, Sample]] = {}

    async def run(self) -> None:
        settings, auditor = self._scene.settings, self._scene.auditor
        await once(lambda: not self._workload.filling, "the first pods to arrive")
        await once(lambda: auditor.bound_at, "the first pod to be bound")
        if settings.spell_s:
            await asyncio.sleep(settings.calm_s)  # It takes some pods to warm a server up.
            await self._follow("a standby, through every fault", self._scene.cluster.witness)
        await asyncio.sleep(settings.calm_s)
        rounds = plan(settings)
        for number, lanes in enumerate(rounds, 1):
            log.info("round %d of %d, after %s", number, len(rounds), self.report.progress())
            await self._play(number, lanes)
            await self._recover()
        await self._spell()
        await self._drain()
        await self._bill()
        if settings.spell_s:
            await self._weigh()

    async def observe(self) -> None:
        """Time the waiting pods, sample the load, and restart whatever has crashed."""
        scene, started_at = self._scene, time.monotonic()
        while True:
            await asyncio.sleep(0.2)
            now = time.monotonic()
            scene.auditor.tick(now, scene.timeline.recovered_at)
            scene.auditor.gangs.tick(now, scene.timeline.touches)
            scene.auditor.batch.tick(now, scene.timeline)
            for member in scene.cluster.members:
                if not member.held_down and (status := member.child.exit_code) is not None:
                    crash = str(member.child.failure(f"crashed with status {status}"))
                    log.warning("%s", crash)
                    if isinstance(member, Server | Fleet):
                        scene.mishaps.append(crash)
                    member.restart()
            if now - started_at >= self.report.seconds:
                self.report.sample()

    async def _play(self, number: int, lanes: Round) -> None:
        async def play(lane: list[str]) -> None:
            for kind in lane:
                rng = random.Random(f"{self._scene.settings.seed} {number} {kind}")
                await asyncio.sleep(rng.random() / 2)
                log.info("  %s ...", kind)
                async with _not_hanging(kind):
                    bites = await self._faults[kind](self._scene, rng)
                log.info("  %s: %s", kind, dict(bites))
                self.report.injected(kind, bites)

        tasks = [asyncio.ensure_future(play(lane)) for lane in lanes]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _recover(self) -> None:
        """No new fault may excuse a pod that this round has left waiting."""
        cluster, auditor = self._scene.cluster, self._scene.auditor
        await cluster.until_all_alive()
        await cluster.roles()
        now = time.monotonic()
        await once(lambda: auditor.fitting_since > now, "the pods that fit to be bound")
        partial = auditor.gangs.partial.values()
        await once(lambda: all(g.partial_since > now for g in partial), "partial gangs to settle")

    async def _spell(self) -> None:
        settings = self._scene.settings
        log.info("no more faults, after %s", self.report.progress())
        if settings.spell_s:
            leader, _ = await self._scene.cluster.roles()
            await self._follow("a leader, in its last spell", leader)
        await asyncio.sleep(settings.spell_s)
        while self.report.short_of() and time.monotonic() < self._ends_at and not self.large.broken:
            await asyncio.sleep(1)

    async def _clear(self) -> None:
        """Delete all pods but the few that budgets keep, and give the servers time to forget."""
        auditor, self._workload.clearing = self._scene.auditor, True
        await once(
            lambda: all(map(auditor.budgets.covers, auditor.pods.values())), "the pods to go"
        )
        await asyncio.sleep(_SETTLE_S)
        self._workload.clearing = False

    async def _sample(self, server: Server) -> Sample:
        await server.get("/metrics")  # It keeps the last scrape's text, which lists the pods.
        return Sample(server.child.pid, len(self._scene.auditor.bound_at), await server.census())

    async def _follow(self, name: str, server: Server) -> None:
        await self._drain()
        await self._clear()
        self._followed[name] = server, await self._sample(server)
        self._workload.arriving = True

    async def _weigh(self) -> None:
        await self._clear()
        for name, (server, before) in self._followed.items():
            if (after := await self._sample(server)).pid == before.pid:
                self.report.memory[name] = Growth(before, after)
            else:
                self._scene.mishaps.append(f"the memory of {name} is unknown, as it was restarted")

    async def _drain(self) -> None:
        """Make room until every pod is bound. Then each ledger must hold just what is booked."""
        cluster, auditor = self._scene.cluster, self._scene.auditor
        self._workload.arriving = False
        log.info("draining, after %s", self.report.progress())
        sources = self._workload, self.large, self.jobs
        await once(lambda: all(each.at_rest for each in sources), "the last pods to be bound")

        async def agreed() -> bool:
            servers = (*cluster.servers, cluster.witness)
            return all([await each.metric("booked_mib") == auditor.booked_mib for each in servers])

        await eventually(agreed, "every server's ledger to agree with the audit")

    async def _bill(self) -> None:
        """The witness reads what the leaders have stored, and needs no token."""
        until = datetime.now(UTC).replace(microsecond=0)
        scene, wall_s = self._scene, time.time() - time.monotonic()
        moment, witness = until.timestamp() - wall_s, scene.cluster.witness
        reported = await witness.gpu_hours(until)
        self.report.hours = scene.auditor.hours.until(moment), reported
        by_pod = await witness.report(until, "pod")
        self.report.unsized_pod_hours = by_pod.get("unsized_pod_hours", 0)
        self.report.unwatched = [
            (datetime.fromisoformat(each["from"]), datetime.fromisoformat(each["to"]))
            for each in by_pod["unknown"]
            if each["reason"] == "not-watched"
        ]
        hours = {item["pod"]: item["gpu_hours"] for item in by_pod["items"]}
        stored = Stored()
        await stored.read(KafkaBus(scene.cluster.kafka), until.timestamp())
        self.report.stored_hours = scene.auditor.hours.until(stored.until - wall_s), stored.hours
        self.report.unstored_s = stored.unwatched_s
        differences = Differences(scene.auditor.hours, scene.timeline, moment, wall_s)
        self.report.differences = {
            team: list(differences.lines(team, hours, stored.tenures)) for team in TEAMS
        }


@contextlib.asynccontextmanager
async def _not_hanging(kind: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(3 * HANG_S):
            yield
    except TimeoutError as error:
        raise GpubusError(f"{kind} did not bite in {3 * HANG_S} s") from error
