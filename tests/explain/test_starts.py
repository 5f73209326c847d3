"""When waiting jobs are said to start."""

import asyncio
import random
from collections import Counter

import pytest

from benchmarks import starts as benchmark
from benchmarks.queue_waits import nodes_for
from consumers.api import starts as api
from consumers.explain.answers import Start
from consumers.explain.queue import QueueReport
from consumers.explain.starts import estimate, sketch
from consumers.explain.starts.reading import SceneReader
from consumers.explain.starts.scene import Kind, Party, Room, Scene, Seat, Task, Work
from consumers.placement.policies import make_policy
from consumers.placement.trial import finish
from consumers.state.past_runs import family
from gpubus.inputs.jobs import load_jobs
from gpubus.render.starts import start_range, start_sentence
from gpubus.replay.cluster import Cluster
from gpubus.replay.timeline import Timeline
from pipeline.request import DEFAULT_POLICY
from tests.support.quotas import team
from tests.support.site import NEVER, Site, apart_from, job

MINUTE, HOUR = 60, 3600


def lasting(minutes, name, size=1, spec=None, **options):
    spec = {"activeDeadlineSeconds": minutes * MINUTE, "terminationGracePeriodSeconds": 0} | (spec or {})  # fmt: skip
    return job(name, size, spec=spec, **({} if "mem" in options else {"gpu": 1}) | options)


def site_with(*jobs, nodes=(1,), objects=()):
    """They all come in one second, in this order."""
    site = Site(*nodes)
    site.apply(*objects)
    for manifests in jobs:
        site.apply(*manifests)
        site.run(0)
    return site


def times_of(site):
    return api.StartTimes(site.view, site.scheduler, lambda: site.view.now)


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(api, "_PATIENCE_S", 60)


async def starts(site, times=None):
    items = list(QueueReport(site.view, site.scheduler, site.view.now).items())
    await (times or times_of(site)).fill(items)
    return {item.name: item.start for _, item in items}


async def minutes(site, times=None):
    found = await starts(site, times)
    return {name: start and round(start.likely_seconds / MINUTE) for name, start in found.items()}


def have_run(site, **lengths):
    """One after another. Days pass, so that they are not expected to come again."""
    for name, seconds in lengths.items():
        for number in range(10):
            site.apply(*job(f"{name}-{number}", gpu=1))
            site.run(seconds, every=seconds)
            site.cluster.end(f"{name}-{number}")
    site.run(73 * HOUR, every=73 * HOUR)


async def test_pods_start_at_the_deadlines_of_those_before_them():
    site = site_with(lasting(10, "a"), lasting(5, "b"), job("c", gpu=1), job("d", gpu=1))
    site.run(2 * MINUTE, every=MINUTE)
    assert await minutes(site) == {"b": 8, "c": 13, "d": None}
    start = (await starts(site))["b"]
    assert start == Start(earliest_seconds=0, likely_seconds=480, latest_seconds=480, basis="deadlines")  # fmt: skip


async def test_without_history_or_a_deadline_it_is_unknown():
    assert await starts(site_with(job("a", gpu=1), job("b", gpu=1))) == {"b": None}


async def test_a_gang_waits_for_the_last_of_its_room():
    running = (lasting(n, f"r{n}", gpu=2) for n in (10, 20, 40))
    site = site_with(*running, job("gang", 2, gpu=2), nodes=(2, 2, 2))
    assert await minutes(site) == {"gang": 20}


async def test_a_team_at_its_limit_waits_for_its_own_pod_and_not_for_another():
    limit = team("a", namespaces=["a"], limit={"*": 1})
    jobs = lasting(30, "a/own"), lasting(5, "b/other"), job("a/next", gpu=1)
    assert await minutes(site_with(*jobs, nodes=(2,), objects=[limit])) == {"next": 30}


async def test_only_the_nodes_that_it_accepts_count():
    jobs = lasting(5, "x", on="a"), lasting(30, "y", on="b"), job("w", gpu=1, on="b")
    assert await minutes(site_with(*jobs, nodes=(1, 1))) == {"w": 30}


async def test_a_share_needs_a_part_of_a_card_and_a_whole_card_needs_all_of_it():
    shares = lasting(5, "x", mem=8000), lasting(30, "y", mem=8000)
    site = site_with(*shares, lasting(1, "share", mem=8000), job("whole", gpu=1))
    assert await minutes(site) == {"share": 5, "whole": 30}


async def test_a_pod_that_lacks_cpu_waits_for_that():
    jobs = lasting(5, "x"), lasting(30, "y", needs={"cpu": 60}), job("w", gpu=1, needs={"cpu": 9})
    assert await minutes(site_with(*jobs, nodes=(2,))) == {"w": 30}


async def test_room_that_is_held_for_a_higher_priority_is_not_counted_on():
    big = lasting(10, "big", gpu=2, priority=9, spec=NEVER)
    site = site_with(lasting(5, "x"), lasting(30, "y"), big, job("small", gpu=1), nodes=(2,))
    assert await minutes(site) == {"big": 30, "small": 40}


async def test_a_light_user_goes_before_an_earlier_flood():
    site = site_with(*(lasting(10, f"a/a{n}") for n in range(3)))
    site.run(MINUTE, every=MINUTE)
    site.submit(lasting(10, "b/b"))
    found = await minutes(site)
    assert (found["b"], found["a2"]) == (9, 29)


async def test_it_is_unknown_for_what_lacks_more_than_room():
    others = job("huge", gpu=3), job("apart", gpu=1, spec=apart_from("y")), job("half", 2, gpu=1)[:1]  # fmt: skip
    site = site_with(lasting(5, "x"), lasting(30, "y"), *others, nodes=(2,))
    assert await minutes(site) == {"huge": None, "apart": None, "half": None}


async def test_a_pod_that_preempts_starts_within_its_victims_grace():
    victim = job("x", gpu=1, spec={"terminationGracePeriodSeconds": 180})
    assert start_range((await starts(site_with(victim, job("w", gpu=1, priority=9))))["w"]) == "within 3m"  # fmt: skip


@pytest.mark.parametrize(("name", "age", "least", "most"), [
    ("short-99", 1, 7, 12), ("long-99", 1, 100, 140), ("long-99", 90, 15, 50),
    ("short-99", 30, 70, 110),
])  # fmt: skip
async def test_a_running_job_goes_by_its_like_and_by_its_age(name, age, least, most):
    site = Site(1)
    have_run(site, short=10 * MINUTE, long=2 * HOUR)
    site.submit(job(name, gpu=1), job("w", gpu=1))
    site.run(age * MINUTE, every=MINUTE)
    start = (await starts(site))["w"]
    assert start.basis == "history"
    assert least <= start.likely_seconds / MINUTE <= most


async def test_history_gives_no_end_to_a_server():
    site = Site(1)
    have_run(site, job=10 * MINUTE)
    (server,) = job("web", gpu=1)
    owner = {"kind": "StatefulSet", "name": "web", "uid": "w", "controller": True}
    server["metadata"]["ownerReferences"] = [owner]
    site.submit([server], job("w", gpu=1))
    assert await starts(site) == {"w": None}


async def test_an_estimate_is_kept_and_counts_down_until_a_new_job_comes(monkeypatch):
    made = []
    monkeypatch.setattr(api, "estimate", lambda *given: made.append(1) or estimate(*given))
    monkeypatch.setattr(api, "_REST", 0)
    times = times_of(site := site_with(lasting(10, "a"), lasting(10, "b")))
    await asyncio.gather(starts(site, times), starts(site, times))
    site.run(5)
    assert ((await starts(site, times))["b"].latest_seconds, len(made)) == (595, 1)
    site.submit(job("c", gpu=1))
    assert (await minutes(site, times), len(made)) == ({"b": 10, "c": 20}, 2)
    monkeypatch.setattr(api, "_REST", 1e12)
    for name in "de":
        site.submit(job(name, gpu=1))
        await starts(site, times)
    assert len(made) == 3


async def test_a_failed_estimate_spoils_no_answer(monkeypatch, caplog):
    monkeypatch.setattr(api, "estimate", None)
    assert await starts(site_with(lasting(10, "a"), lasting(10, "b"))) == {"b": None}
    assert "estimating start times failed" in caplog.text


def test_a_middle_far_beyond_past_waits_is_drawn_back_but_stays_in_its_range():
    def start(waited_s):
        kind, work = Kind("a", 1000), Work(Party((0, 1)), 1, 1, 1000)
        ended = [Task(kind, work, -80 * HOUR, n * 1800, (), waited_s) for n in range(1, 20)]
        running, waiting = [Task(kind, work, 0, seats=[Seat(0, 1)])], {"w": Task(kind, work, 0)}
        scene = Scene([Room(1)], [0, 0], [], running, waiting, ended, 96 * HOUR, 12 * HOUR)
        return finish(estimate(scene, {"w"}))["w"]

    plain, drawn = start(0), start(HOUR)
    assert plain.earliest_seconds <= drawn.likely_seconds < 0.8 * plain.likely_seconds
    assert drawn.latest_seconds == plain.latest_seconds


async def test_jobs_beyond_its_effort_are_unknown(monkeypatch):
    monkeypatch.setattr(sketch, "_EFFORT", 50)
    found = await minutes(site_with(*(lasting(1, f"p{n:02}") for n in range(40))))
    assert (found["p01"], found["p39"]) == (1, None)


def test_the_benchmarks_scene_is_the_one_that_a_server_reads(tmp_path):
    draw, now = random.Random(1).choice, 6 * HOUR
    rows = (f"{n},{draw('ab')},{1 + 400 * n},{draw((900, 4000, 9000))},{draw(('1,1', '1,4', '2,8'))}" for n in range(80))  # fmt: skip
    (path := tmp_path / "jobs.csv").write_text("\n".join(["job,team,submit_s,duration_s,pods,gpus_per_pod", *rows]))  # fmt: skip
    jobs, read = load_jobs(path), []
    cluster = Cluster(nodes := nodes_for(jobs, 150), make_policy(DEFAULT_POLICY))

    def look(timeline):
        if timeline.now >= now and not read:
            reader = SceneReader(cluster.view, cluster.scheduler, timeline.now)
            read.extend((timeline.now, finish(reader.read([*cluster.scheduler.queue.jobs.values()]))))  # fmt: skip

    histories = Timeline(cluster, jobs, controllers=[look]).play()
    month = benchmark.Month(len(nodes), [benchmark.played(each) for each in histories])

    def facts(scene, tasks):
        assert tasks
        return Counter(
            (t.kind[:2], t.work[1:4], t.since_s, t.most_s, t.waited_s, *sorted(t.seats), *(round(scene.uses[u]) for u in t.work.party.users))
            for t in tasks
        )  # fmt: skip

    ours, theirs = read[1], month.scene(read[0])
    assert facts(ours, ours.running) == facts(theirs, theirs.running)
    assert facts(ours, ours.ended) == facts(theirs, theirs.ended)
    assert facts(ours, ours.waiting.values()) == facts(theirs, theirs.waiting.values())
    assert [room.cards for room in ours.nodes] == [room.cards for room in theirs.nodes]


@pytest.mark.parametrize("names", [("Job/tune-17", "Job/tune-203"), ("Pod/eval-x7k2p", "Pod/eval-bqzmw")])  # fmt: skip
def test_numbered_jobs_are_one_family(names):
    assert len(set(map(family, names))) == 1
    assert family(names[0]) != family("Job/train-17")


@pytest.mark.parametrize(("times", "basis", "text"), [
    ((600, 1500, 7300), "history", "It should start in ~25m (10m-2h), going by how long jobs have run here."),
    ((20, 200_000, None), "history", "It should start in ~2d (1m or more), going by how long jobs have run here."),
    ((0, 600, 600), "deadlines", "It should start within 10m, going by the deadlines of the pods before it."),
])  # fmt: skip
def test_the_wording(times, basis, text):
    fields = zip(("earliest_seconds", "likely_seconds", "latest_seconds"), times, strict=True)
    assert start_sentence(Start(**dict(fields), basis=basis)) == text
