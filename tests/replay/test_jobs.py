"""`gpubus replay --jobs`, as an operator runs it."""

import csv
import json

import pytest
import yaml
from typer.testing import CliRunner

from gpubus.cli.main import app
from pipeline.errors import UsageError
from tests.support.quotas import elastic

HEADER = "job,team,submit_s,duration_s,pods,gpus_per_pod,gpu_milli\n"
JOBS = HEADER + "x,ml,10,3600,1,1,1000\ngang,ml,20,100,2,2,1000\nshare,web,30,7200,1,1,500\n"


def node_file(mode="share"):
    cards = "[{model: A10}, {model: A10}]"
    return "nodes:\n" + "".join(
        f"- {{name: {name}, mode: {mode}, cpu: 8, memory: 32Gi, gpus: {cards}}}\n" for name in "ab"
    )


@pytest.fixture
def replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, jobs=JOBS, mode="share"):
        (tmp_path / "nodes.yaml").write_text(node_file(mode))
        (tmp_path / "jobs.csv").write_text(jobs)
        line = ["replay", "--nodes=nodes.yaml", "--jobs=jobs.csv", *flags]
        result = CliRunner().invoke(app, line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.fixture
def schedule(replay, tmp_path):
    def run(*flags, **files):
        replay("--schedule=out.csv", "--policy=binpack", *flags, **files)
        header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
        assert header == ["job", "pod", "node", "gpus", "start_s", "end_s"]
        return [" ".join(row) for row in rows]

    return run


def test_a_gang_starts_whole_once_the_share_that_passed_it_has_ended(schedule):
    assert schedule() == [
        "x 0 a 0 10 3610",
        "gang 0 a 0|1 7230 7330",
        "gang 1 b 0|1 7230 7330",
        "share 0 a 1 30 7230",
    ]


def test_room_is_held_after_the_given_time(schedule):
    starts = [row.split()[-2] for row in schedule("--reserve-after-seconds=5")]
    assert starts == ["10", "3610", "3610", "3710"]


def test_the_kubelet_of_an_observe_node_hands_out_and_takes_back(schedule):
    jobs = HEADER + "".join(f"j{n},ml,{n},100,1,1,1000\n" for n in range(1, 6))
    assert schedule(jobs=jobs, mode="observe")[3:] == ["j4 0 b 1 4 104", "j5 0 a 0 101 201"]


def test_pods_wait_for_cpu_with_or_without_gpus(schedule):
    jobs = "job,submit_s,duration_s,gpus_per_pod,cpu_milli\n"
    jobs += "a,1,100,1,8000\nb,2,200,0,8000\nc,3,500,1,8000\nd,4,50,0,8000\n"
    assert schedule(jobs=jobs)[2:] == ["c 0 a 0 101 601", "d 0 b  202 252"]


def test_policies_are_compared_by_their_waits(replay):
    jobs = HEADER + "x,a,0,9000,1,1,1000\ny,a,0,9000,1,1,1000\nz,B,1800,60,1,2,1000\n"
    flags = ("--policy=binpack,spread",)
    packed, spread = json.loads(replay(*flags, "-o", "json", jobs=jobs))["items"]
    assert (packed["waits"]["mean_hours"], packed["allocated_percent"]) == (0, 50)
    two_hours = {"jobs": 1, "mean_hours": 2, "p99_hours": 2, "longest_hours": 2}
    assert (spread["waits"], spread["team_waits"]) == (two_hours, {"b": two_hours})
    lines = [line.split() for line in replay(*flags, jobs=jobs).splitlines()]
    assert ["spread", "3", "50.00%", "2.00", "2.00", "2.00", "-", "-"] in lines


def test_jobs_that_can_never_fit_hold_up_nobody_and_are_explained(replay):
    jobs = HEADER + "wide,a,1,9,1,3,1000\nlong,a,1,9,3,2,1000\nx,a,99999,9,2,2,1000\n"
    (found,) = json.loads(replay("-o", "json", jobs=jobs))["items"]
    assert (found["ended"], found["waits"]["longest_hours"]) == (1, 0)
    assert found["never_ended"] == {
        "node has too few GPUs": 1,
        "the gang waits until all of its members fit": 1,
    }


def test_a_spreadsheets_table_in_any_order_gives_the_same(schedule):
    header, *rows = JOBS.replace(",", ";").replace("3600", "3 600").splitlines()
    saved = "\r\n".join(["\ufeffLast month", "", header.upper(), *reversed(rows), ";;;"])
    assert schedule(jobs=saved) == schedule()


def test_a_name_is_never_a_formula_and_a_job_may_take_no_time(schedule):
    assert schedule(jobs=HEADER + "=1+1,a,5,0,1,1,1000\n") == ["'=1+1 0 a 0 5 5"]


def test_a_numbered_job_keeps_the_name_that_it_has_in_the_input(schedule):
    assert schedule(jobs=HEADER + "007,a,5,0,1,1,1000\n") == ["007 0 a 0 5 5"]


def test_the_waits_are_plotted(replay, tmp_path):
    replay("--plot=waits.svg", "--policy=priced,spread")
    assert "spread: mean 0.67 h" in (tmp_path / "waits.svg").read_text()


MISTAKES = {
    "no rows": ((), HEADER, "has no job"),
    "a missing column": ((), "job,submit_s,gpus_per_pod\n", "no column duration_s"),
    "a name twice": ((), JOBS + "x,a,1,1,1,1,1000\n", "line 5: job 'x' is there twice"),
    "a row of sums": ((), JOBS + "Total,a,60,10900,4,4,1000\n", "line 5 seems to sum up"),
    "a negative time": ((), HEADER + "x,a,1,-5,1,1,1000\n", "line 2: duration_s is '-5'"),
    "milliseconds": ((), HEADER + "x,a,1700000000000,5,1,1,1000\n", "write seconds"),
    "no pods": ((), HEADER + "x,a,1,5,0,1,1000\n", "pods is 0; write a number from 1 to 900"),
    "an empty cell": ((), HEADER + "x,a,1,5,,1,1000\n", "pods is empty"),
    "a short row": ((), HEADER + "x,a,1,5\n", "line 2: gpus_per_pod is empty"),
    "a row cut before its share": ((), HEADER + "x,a,1,5,1,1\n", "line 2: gpu_milli is empty"),
    "too many cards": ((), HEADER + "x,a,1,5,1,9999,1000\n", "gpus_per_pod is 9999"),
    "both inputs": (("--pods=jobs.csv",), JOBS, "either --pods"),
    "a flag for pods": (("--inflate=2",), JOBS, "--inflate goes with --pods"),
    "two schedules": (("--schedule=o.csv", "--policy=priced,spread"), JOBS, "only one --policy"),
    "an input as output": (("--schedule=jobs.csv",), JOBS, "would be overwritten"),
}


@pytest.mark.parametrize(("flags", "jobs", "want"), MISTAKES.values(), ids=list(MISTAKES))
def test_mistakes_are_named(replay, flags, jobs, want):
    with pytest.raises(UsageError, match=want):
        replay(*flags, jobs=jobs)


@pytest.mark.parametrize(("flags", "lost"), [((), 1.5), (("--checkpoint-seconds=3600",), 0.5)])
def test_a_team_borrows_until_its_lender_comes(replay, tmp_path, flags, lost):
    quotas = [elastic(team, 2, key="nvidia.com/gpu") for team in ("ml", "web")]
    (tmp_path / "q.yaml").write_text(yaml.safe_dump_all(quotas))
    jobs = "".join(f"m{n},ml,1,36000,1,1,1000\n" for n in range(4)) + "w,web,5401,60,1,1,1000\n"
    (found,) = json.loads(replay("--quotas=q.yaml", "-ojson", *flags, jobs=HEADER + jobs))["items"]
    assert (found["ended"], found["evictions"], found["lost_gpu_hours"]) == (5, 1, lost)
    assert found["team_waits"]["web"]["longest_hours"] == 0
    assert found["guaranteed_waits"]["jobs"] == 3
    assert "GUARANTEED" in replay("--quotas=q.yaml", jobs=HEADER + jobs)


IDLE_FLAGS = {
    "--pods=p.csv --lend-unguaranteed": "--lend-unguaranteed does nothing without --quotas",
    "--pods=p.csv --reserve-after-seconds=0": "--reserve-after-seconds does nothing without --jobs",
    "--pods=p.csv --seed=1": "--seed does nothing without --inflate",
    "--jobs=j.csv --seed=1": "--seed does nothing without --inflate",
    "--jobs=j.csv --lend-unguaranteed": "--lend-unguaranteed does nothing without --quotas",
    "--jobs=j.csv --checkpoint-seconds=9": "--checkpoint-seconds does nothing without --quotas",
    "--jobs=j.csv --gpushare-unit=MiB": "--gpushare-unit does nothing without --pods or --quotas",
    "--pods=p.csv --inflate=1 --seed=1 --gpushare-unit=MiB": "",
    "--jobs=j.csv --reserve-after-seconds=0": "",
    "--jobs=j.csv --quotas=q.yaml --lend-unguaranteed --checkpoint-seconds=9 --gpushare-unit=MiB": "",
}


@pytest.mark.parametrize(("flags", "warning"), IDLE_FLAGS.items(), ids=list(IDLE_FLAGS))
def test_a_flag_that_does_nothing_is_taken_with_a_warning(tmp_path, monkeypatch, flags, warning):
    monkeypatch.chdir(tmp_path)
    quotas = [elastic(team, 2, key="nvidia.com/gpu") for team in ("ml", "web")]
    pods = "name,cpu_milli,memory_mib,num_gpu,gpu_milli\nx,0,0,1,500\n"
    files = {"n.yaml": node_file(), "j.csv": JOBS, "p.csv": pods}
    for name, text in (files | {"q.yaml": yaml.safe_dump_all(quotas)}).items():
        (tmp_path / name).write_text(text)
    result = CliRunner().invoke(app, f"replay --nodes=n.yaml {flags}", catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, warning and f"gpubus: {warning}\n")


def test_a_cards_size_is_needed_only_by_a_quota_of_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "j.csv").write_text(HEADER + "x,ml,1,60,1,1,1000\ny,ml,1,60,1,1,1000\n")

    def longest_wait(quota, size=""):
        (tmp_path / "n.csv").write_text(f"sn,cpu_milli,memory_mib,gpu,model,gpu_memory_mib\na,1000,1024,2,P40,{size}")  # fmt: skip
        (tmp_path / "q.yaml").write_text(yaml.safe_dump(quota))
        line = "replay --nodes=n.csv --jobs=j.csv --quotas=q.yaml -ojson"
        result = CliRunner().invoke(app, line, catch_exceptions=False)
        return json.loads(result.stdout)["items"][0]["waits"]["longest_hours"]

    assert longest_wait(elastic("ml", 2, key="nvidia.com/gpu")) == 0
    with pytest.raises(UsageError, match=r"the quota ml/team counts memory; .*gpu_memory_mib"):
        longest_wait(elastic("ml", 40, 40))
    assert longest_wait(elastic("ml", 40, 40), 16384) == 0
    assert longest_wait(elastic("ml", 40, 40), 24576) > 0
