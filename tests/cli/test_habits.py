"""kubectl's habits, on every command. Only a small server of the test's own is started."""

import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import msgspec
import pytest
import typer
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpubus.cli.examples import EXAMPLES
from gpubus.cli.listing import read_selector
from gpubus.cli.main import app
from pipeline.errors import UsageError
from pipeline.events import encode
from pipeline.kube.objects import NodeSpec
from pipeline.kube.webhooks import REGISTRATION, SERVER_ANNOTATION
from tests.support.command import Command
from tests.support.lists import list_nodes, list_pods
from tests.support.manifests import waiter
from tests.support.world import World, kube_node

ROOT = typer.main.get_command(app)


def walk(group, path=""):
    for name, each in group.commands.items():
        if not each.hidden:
            yield f"{path}{name}", each
            if hasattr(each, "commands"):
                yield from walk(each, f"{path}{name} ")


COMMANDS = dict(walk(ROOT))


def flags(name):
    return {word for each in COMMANDS[name].params for word in each.opts if word[0] == "-"}


def parsed(line):
    """The command that a line would run, and its values."""
    ctx = ROOT.make_context("gpubus", shlex.split(line))
    while hasattr(ctx.command, "commands"):
        name, command, rest = ctx.command.resolve_command(ctx, [*ctx._protected_args, *ctx.args])
        ctx = command.make_context(name, rest, parent=ctx)
    return ctx.command, ctx.params


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    return Command(monkeypatch, capsys, tmp_path, tmp_path / "config")


async def test_every_command_has_a_job_examples_that_parse_and_whole_flags(command, capsys):
    overview = await command("-h")
    assert overview == await command("")
    for name, each in COMMANDS.items():
        assert re.search(rf"^  {name.split()[0]} ", overview, re.MULTILINE)
        with pytest.raises(typer.Exit):
            parsed(f"{name} -h")
        text = capsys.readouterr().out
        assert max(map(len, (overview + text).splitlines())) <= 80
        assert flags(name) <= set(re.split(r"[\s,]+", text))
        assert not re.search(r"<\w+( range)?>|\w-\n", text)
        for line in EXAMPLES[name]:
            assert f"  gpubus {line}\n" in text
            meant = getattr(each, "commands", {name: each}).values()
            assert parsed(line.partition(" >")[0])[0] in [one.loaded for one in meant]


def test_every_command_has_the_flags_that_apply_to_it(command):
    for name in COMMANDS:
        assert ("--context" in flags(name)) == ("--server" in flags(name)), name
        if "-o" in flags(name):
            assert parsed(f"{EXAMPLES[name][0]} -o wide")[1]["output"] == "wide"
    for name in ("top node", "top pod", "top job", "jobs", "serving", "queue", "idle", "report"):
        assert {"-l", "--sort-by", "-n"} <= flags(name)


@pytest.mark.parametrize(
    "line",
    [
        "-n top -o json -w top pod",
        "top -n top pods -ojson -w",
        "--namespace=top -w top -o=json po",
        "-w -ntop --output json top pod",
    ],
)
def test_flags_may_come_anywhere_and_nouns_may_be_plural(command, line):
    assert parsed(line) == parsed("top pod -n top -o json -w")


async def test_version(command):
    command.setenv("GPUBUS_VERSION", "v2")  # That is the variable of `serving --version`.
    assert await command("--version") == f"gpubus {version('gpubus')}\n"
    assert "complete" in await command("completion fish")


async def test_bash_completes(command):
    script = await command("completion bash")
    program = Path(sys.executable).with_name("gpubus")
    ask = f"COMP_WORDS=(gpubus top pod --so); COMP_CWORD=3; _gpubus_completion {program}"
    said = subprocess.check_output(["bash", "-c", f"{script}\n{ask}; echo $COMPREPLY"], timeout=60)
    assert said == b"--sort-by\n"


SELECTORS = {
    "": True,
    "app=llm": True,
    "app == llm, example.com/tier": True,
    "app!=llm": False,
    "team!=a": True,
    "app in (web, llm),!team": True,
    "app notin (web,llm)": False,
    "example.com/tier>1": True,
    "example.com/tier<2": False,
    "app=": False,
    "team": False,
}


def test_selectors_are_kubectls():
    labels = {"app": "llm", "example.com/tier": "2"}
    assert {text: read_selector(text).matches(labels) for text in SELECTORS} == SELECTORS
    for text in ("app=a b", "app in a", "=llm", "app,", "app:llm", "!app=llm"):
        with pytest.raises(UsageError, match="write it as app=llm"):
            read_selector(text)


def queued(name, kind, gpus):
    counts = {"position": gpus, "priority": 0, "pods": 1, "gpus": gpus, "waited_seconds": 0}
    return counts | {"namespace": "default", "name": name, "kind": kind, "state": "", "reason": ""}


def idler(name, peak_mib):
    unknown = dict.fromkeys(("gpus", "idle_gpu_hours", "mean_load_percent", "booked_mib"))
    known = {"idle_seconds": 0, "measured_seconds": 0, "peak_mib": peak_mib}
    return unknown | known | {"namespace": "default", "pod": name, "node": "a"}


def quota(name, used, stopped):
    limit = {
        "unit": "memory_mib" if used else "cores",
        "used": used or 50,
        "borrowed": 0,
        "lent": 0,
    }
    counts = {"waiting_pods": stopped, "stopped_pods": stopped, "blocked_pods": 0}
    names = {"namespace": name, "name": "q", "kind": "", "api_version": "", "namespaces": []}
    return names | counts | {"limits": [limit | {"min": None, "max": 99}], "problems": []}


def decided(time, pod, *cards):
    return {"time": f"2026-01-{time}:00:00Z", "kind": "bound", "pod": pod, "gpu_indexes": cards}


def holder(pod, gpu, share):
    known = {"pod_uid": pod, "node": "a", "model": None, "started_at": "2026-01-01T00:00:00Z"}
    return known | {"pod": pod, "gpu": gpu, "gpu_share": share}


def bill(by):
    rows = [("a", "web", 1), ("a", "llm", 2), ("a", None, 4), ("b", "llm", 3), ("b", "ocr", 8)]
    items = [
        {key: {"namespace": space, "label:app": app_name, "model": "T4"}[key] for key in by}
        | {"gpu_hours": hours, "measured_gpu_hours": 0, "used_gpu_hours": None}
        for space, app_name, hours in rows
    ]
    return {
        "from": "2026-01-01T00:00:00Z",
        "to": "2026-01-02T00:00:00Z",
        "items": items,
        "unknown": [],
    }


@pytest.fixture
async def served(tmp_path):
    """The context `prod` leads to a server with two nodes. The current one leads nowhere."""
    world = World()
    for name, size in {"a": 1000, "b": 2000}.items():
        world.add_node(name, size)
    for name, (size, app_name) in {
        "x": (100, "web"),
        "y": (1500, "llm"),
        "z": (300, "llm"),
    }.items():
        manifest = waiter(name, age=10**8 + size, mem=size)
        owner = {"kind": "Job", "name": app_name, "uid": app_name}
        manifest["metadata"] |= {"labels": {"app": app_name}, "ownerReferences": [owner]}
        world.schedule(manifest)
    member = waiter("member", gang="g", size=2, mem=1)
    member["metadata"]["labels"]["team"] = "ml"
    world.offer(member)
    drained = msgspec.structs.replace(kube_node("b"), spec=NodeSpec(unschedulable=True))
    drained.metadata.labels = {"pool": "big"}
    world.view.node_seen(drained)

    async def answer(request):
        bodies = {
            REGISTRATION: {"metadata": {"annotations": {SERVER_ANNOTATION: url}}},
            "/v1/nodes": list_nodes(world.view),
            "/v1/free": {"items": []},
            "/v1/pods": list_pods(world.view),
            "/v1/queue": {
                "items": [queued("x", "pod", 1), queued("z", "gang", 2), queued("g", "gang", 3)]
            },
            "/v1/quotas": {"items": [quota("a", 5, 2), quota("b", 9, 0), quota("c", None, 1)]},
            "/v1/history": {
                "items": [
                    decided("01T01", "z", 1),
                    decided("01T02", "x"),
                    decided("02T01", "y", 0),
                ],
                "matched": 3,
            },
            "/v1/holders": {
                "at": "2026-01-01T03:00:00Z",
                "items": [holder("z", 0, 0.25), holder("x", 1, 1), holder("y", None, None)],
                "unknown": [],
            },
            "/v1/idle": {
                "items": [idler("x", 9), idler("y", None), idler("z", 5)],
                "matched": 3,
                "unknown_pods": 0,
            },
        }
        if request.path == "/v1/report":
            bodies[request.path] = bill(request.query.getall("by"))
        return web.Response(body=encode(bodies[request.path]))

    routes = web.Application()
    routes.router.add_get("/{path:.*}", answer)
    async with TestServer(routes) as server:
        url = str(server.make_url("")).rstrip("/")
        config = {
            "current-context": "lost",
            "clusters": [{"name": "prod", "cluster": {"server": url}}],
            "contexts": [
                {"name": "lost", "context": {"namespace": "elsewhere"}},
                {"name": "prod", "context": {"cluster": "prod"}},
            ],
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        yield


async def test_a_context_names_the_cluster_and_the_namespace(served, command, tmp_path):
    assert "no current context" in await command("top pod", status=2)
    assert "it has lost, prod" in await command("top pod --context prd", status=2)
    (tmp_path / "stack.json").write_text("A local stack is not even looked at.")
    assert len((await command.json("--context prod top pod"))["items"]) == 4


async def test_pods_are_chosen_sorted_and_widened(served, command):
    command.setenv("GPUBUS_CONTEXT", "prod")

    async def names(flags):
        table = [line[0] for line in (await command(f"top pod {flags}")).splitlines()[1:-2]]
        assert table == [each["name"] for each in (await command.json(f"top pod {flags}"))["items"]]
        return "".join(table)

    assert await names("--sort-by BOOKED -l app") == "yzx"
    assert await names("--sort-by .metadata.name -l app") == "xyz"
    assert await names("--sort-by={.metadata.creationTimestamp} -l app=llm") == "yz"
    (item,) = (await command.json("top pod -l app,app!=llm"))["items"]
    assert (item["labels"], item["owner"]) == ({"app": "web"}, "Job/web")
    assert int(item["age"].removesuffix("s")) > 0
    assert re.search(
        r"AGE OWNER GANG x .* \d+y Job/web -", await command.words("top pod x -o wide")
    )
    assert await command("top pod -l app=none") == "Nothing matches -l app=none.\n"
    assert "use name, namespace" in await command("top pod --sort-by cpu", status=2)
    assert "give one of them" in await command("top pod x -l app", status=2)


async def test_the_queue_and_idle_pods_are_chosen_by_their_pods_labels(served, command):
    command.setenv("GPUBUS_CONTEXT", "prod")
    queue = await command.json("queue -l app!=llm --sort-by gpus")
    assert [each["name"] for each in queue["items"]] == ["g", "x"]
    idle = await command.json("idle -l app=llm --sort-by peak --limit 1")
    assert ([each["pod"] for each in idle["items"]], idle["matched"]) == (["z"], 2)


async def test_a_cordoned_node_looks_cordoned(served, command):
    words = await command.words("top nodes --context prod -l pool=big -o wide")
    assert re.search(r"MODE PODS b cordoned Tesla T4 1/1 \S+ \? eviction share", words)
    assert "b is cordoned, until: kubectl uncordon b" in words
    assert ("GPUs: 1." in words, "1 GPU(s) take no new pods." in words) == (True, True)


async def test_quotas_are_sorted(served, command):
    for column, order in {"BOOKED": "bac", "over-quota": "acb"}.items():
        found = await command.json(f"quotas --context prod --sort-by {column}")
        assert "".join(each["namespace"] for each in found["items"]) == order
        assert column.upper() in await command.words("quota --context prod")


async def test_history_is_sorted_and_its_table_keeps_each_day_together(served, command):
    command.setenv("GPUBUS_CONTEXT", "prod")
    at = "--node a --at 03:00 --sort-by"
    orders = {"--sort-by pod": "xyz", "--sort-by gpu": "yzx", "--sort-by .lastTimestamp": "zxy"}
    for flags, order in (orders | {f"{at} share": "xzy", f"{at} gpu": "zxy"}).items():
        items = (await command.json(f"history {flags}"))["items"]
        assert "".join(each["pod"] for each in items) == order
    words = await command.words("history --sort-by pod")
    assert re.findall(r"2026-\S+|\b[xyz]\b", words) == ["2026-01-01,", "x", "z", "2026-01-02,", "y"]
    assert "use time, what, node" in await command("history --sort-by share", status=2)


async def test_a_report_counts_only_the_pods_that_match_and_is_sorted(served, command, tmp_path):
    command.setenv("GPUBUS_CONTEXT", "prod")
    (tmp_path / "p.csv").write_text("model,price\nT4,2\n")

    async def rows(flags, figure="gpu_hours"):
        items = (await command.json(f"report {flags}"))["items"]
        assert not any("label:app" in each for each in items)
        return [(each["namespace"], each[figure]) for each in items]

    assert await rows("-l app") == [("a", 3), ("b", 11)]
    assert await rows("-l app!=web --sort-by gpu_hours") == [("b", 11), ("a", 6)]
    priced = f"-l app=llm --sort-by cost --prices {tmp_path}/p.csv"
    assert await rows(priced, "cost") == [("b", 6), ("a", 4)]
    assert "only pods with app=llm" in await command.words("report -l app=llm")
    assert "use namespace, gpu-hours, used" in await command("report --sort-by cost", status=2)


@pytest.mark.parametrize("output", ["table", "csv", "json"])
async def test_a_misspelt_price_is_warned_of(served, command, tmp_path, output):
    (tmp_path / "p.csv").write_text("model,price\nT44,2\n*,1\n")
    assert "T44" not in await command(f"report --context prod --prices {tmp_path}/p.csv -o {output}")  # fmt: skip
    assert "row 'T44' fits no model in this report; the nearest without a row is T4" in command.err


async def test_a_view_of_one_namespace_does_not_pass_for_the_clusters(served, command):
    command.setenv("GPUBUS_CONTEXT", "prod")
    assert await command.words("queue -n ml") == (
        "Nothing waits for a GPU in namespace ml. Others have 3 waiting; -A shows all."
    )
    assert await command.words("quota -n ml") == "No quota limits GPUs in namespace ml."
    assert "UTC, only namespace a " in await command.words("report -n a")
    assert "only namespace a, only pods with app " in await command.words("report -n a -l app")
    assert "only" not in await command.words("report -n a -A")
