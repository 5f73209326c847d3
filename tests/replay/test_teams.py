"""`gpubus replay --jobs` with Teams and Queues, on two A10s and two T4s."""

import csv
import json
from types import SimpleNamespace

import pytest
import yaml
from typer.testing import CliRunner

from gpubus.cli.main import app
from pipeline.errors import UsageError
from tests.support.quotas import kai_queue, team

HEADER = "job,team,user,submit_s,duration_s,gpus_per_pod,gpu_spec\n"
NODES = "nodes:\n" + "".join(
    f"- {{name: n{n}, cpu: 8, memory: 32Gi, gpus: [{{model: {model}}}, {{model: {model}}}]}}\n"
    for n, model in enumerate(("A10", "T4"))
)
FLOOD = [f"f{n},b,,1,90000,1," for n in range(4)]
WINDOW = {"from": "2027-03-01T02:00:00Z", "until": "2027-03-01T03:00:00Z", "guarantee": {"*": 1}}


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(objects, jobs, *flags):
        (tmp_path / "nodes.yaml").write_text(NODES)
        (tmp_path / "jobs.csv").write_text(HEADER + "\n".join(jobs))
        (tmp_path / "teams.yaml").write_text(yaml.safe_dump_all(objects))
        line = ["replay", "--nodes=nodes.yaml", "--jobs=jobs.csv", "--schedule=out.csv", "-ojson"]
        line += ["--quotas=teams.yaml"] * bool(objects)
        result = CliRunner().invoke(app, [*line, *flags], catch_exceptions=False)
        rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
        return SimpleNamespace(
            starts={row["job"]: int(row["start_s"]) for row in rows},
            summary=json.loads(result.stdout)["items"][0],
            said=result.stderr,
        )

    return run


@pytest.mark.parametrize(
    ("objects", "cell"),
    [
        ([team("a", "a-dev", guarantee={"*": 1})], "a-dev"),
        ([team("a", "a-dev", guarantee={"*": 1})], "a"),
        ([kai_queue("a", quota=1), kai_queue("b")], "a"),
    ],
)
def test_a_cell_names_a_namespace_a_team_or_a_queue(play, objects, cell):
    found = play(objects, [*FLOOD, f"x,{cell},,100,10,1,"])
    assert (found.starts["x"], found.summary["guaranteed_waits"]["jobs"]) == (100, 1)


def test_people_take_turns(play):
    sweep = [f"s{n},a,ann,1,1000,1," for n in range(12)]
    found = play([], [*sweep, "x,a,bob,2,10,1,"])
    assert found.starts["x"] == 1001
    assert {user: w["jobs"] for user, w in found.summary["user_waits"].items()} == {
        "ann": 12,
        "bob": 1,
    }
    table = CliRunner().invoke(app, ["replay", "--nodes=nodes.yaml", "--jobs=jobs.csv"]).stdout
    assert "bob 1 0.28 0.28 0.28" in " ".join(table.split())


def test_an_owner_starts_when_its_victim_is_old_enough(play):
    teams = [team("a", guarantee={"*": 1}), team("b", minRuntime="30m")]
    assert play(teams, [*FLOOD, "x,a,,100,10,1,"]).starts["x"] == 1801


def test_a_window_opens_at_its_date_counted_from_the_start(play):
    teams, jobs = [team("a", windows=[WINDOW])], [*FLOOD, "x,a,,100,10,1,"]
    found = play(teams, jobs, "--start=2027-03-01T01:00:00+01:00")
    assert (found.starts["x"], "--start" in found.said) == (7200, False)
    assert "a: none of its windows falls within the jobs' times" in play(teams, jobs).said
    with pytest.raises(UsageError, match="--start is no time"):
        play(teams, jobs, "--start=Thursday")


@pytest.mark.parametrize(
    ("models", "within"), [(["A10"], 0), (["", ""], 1), (["A10", ""], 1), (["T4", "T4"], 1)]
)
def test_only_jobs_that_the_guaranteed_model_covers_are_marked(play, models, within):
    jobs = [f"j{n},a,,{n + 1},100,1,{model}" for n, model in enumerate(models)]
    waits = play([team("a", guarantee={"T4": 1})], jobs).summary["guaranteed_waits"]
    assert (waits["jobs"] if waits else 0) == within


def test_mistakes_in_the_tree_are_warned_of(play):
    said = play([team("a", parent="gone", guarantee={"T4": 3})], FLOOD).said
    for text in ("parent gone does not exist", "1 T4 beyond the cluster", "no quota, such as b"):
        assert text in said


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (team("a", guarantees={"T4": 1}), "Team has no key guarantees there; correct its spelling"),
        (team("a", windows=[WINDOW | {"to": "x"}]), "no key to there.*from, until, guarantee"),
        (team("Speech"), "'Speech' cannot be a Team's name; write metadata.name in lower-case"),
        (kai_queue("a", resources={"gpu": {"qouta": 1}}), "Queue has no key qouta"),
        (team("a") | {"apiVersion": "gpubus.io/v1"}, "is not known; use.*gpubus.io/v1alpha1 Team"),
    ],
)
def test_a_misspelt_field_is_refused(play, manifest, message):
    with pytest.raises(UsageError, match=message):
        play([manifest], FLOOD)
