"""`gpubus replay`."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeVar, get_args

import typer
from msgspec.structs import replace

from gpubus.cli.options import flag
from gpubus.cli.output import Output, print_data
from gpubus.server_settings import ServerSettings
from pipeline.errors import UsageError
from pipeline.manifests import GpushareUnit
from pipeline.request import DEFAULT_POLICY, PolicyName

if TYPE_CHECKING:
    from gpubus.replay.workload import Workload

_POLICIES: tuple[PolicyName, ...] = get_args(PolicyName)
_SEED = 42
_T = TypeVar("_T")


class _Wanted(NamedTuple):
    policies: Sequence[PolicyName]
    title: str
    table: Path | None
    plot: Path | None
    output: Output


class _Teams(NamedTuple):
    quotas: Path | None
    lend_unguaranteed: bool
    checkpoint_s: int | None
    gpushare_unit: GpushareUnit


def replay(
    *,
    nodes: Annotated[Path, flag("nodes", "Node YAML, or an openb node CSV.")],
    pods: Annotated[
        Path | None, flag("pods", "`kubectl get pods -A -o json`, or an openb pod CSV.")
    ] = None,
    jobs: Annotated[Path | None, flag("jobs", "A CSV of jobs, to play through time.")] = None,
    policy: Annotated[
        list[str] | None,
        flag(
            "policy",
            f"{', '.join(_POLICIES)}. Repeat it, or join with commas, to compare several.",
            show_default=DEFAULT_POLICY,
            metavar="NAME",
        ),
    ] = None,
    inflate: Annotated[
        float | None,
        flag(
            "inflate",
            "Shuffle, and repeat or drop pods until they ask for this times the GPUs, such as 1.3.",
            min=0.01,
            max=10,
        ),
    ] = None,
    seed: Annotated[int, flag("seed", "For --inflate.", min=0, max=2**32)] = _SEED,
    placements: Annotated[
        Path | None, flag("placements", "Write each pod's node and cards to this CSV.")
    ] = None,
    schedule: Annotated[
        Path | None, flag("schedule", "Write where and when each pod of --jobs ran to this CSV.")
    ] = None,
    reserve_after_seconds: Annotated[
        float, flag("reserve-after-seconds", "For --jobs, as for `gpubus serve`.", min=0)
    ] = ServerSettings.reserve_after_s,
    quotas: Annotated[
        Path | None, flag("quotas", "For --jobs: quota manifests. A job's team is its namespace.")
    ] = None,
    lend_unguaranteed: Annotated[
        bool, flag("lend-unguaranteed", "For --quotas, as for `gpubus serve`.")
    ] = False,
    checkpoint_seconds: Annotated[
        int | None, flag("checkpoint-seconds", "An evicted job has saved its work so often.", min=1)
    ] = None,
    plot: Annotated[Path | None, flag("plot", "Save a plot: *.png, *.svg or *.pdf.")] = None,
    gpushare_unit: Annotated[
        GpushareUnit, flag("gpushare-unit", "What aliyun.com/gpu-mem counts.")
    ] = "GiB",
    output: Output = "table",
) -> None:
    """Show what a policy would do with these pods, or these jobs through time, on these nodes."""
    from gpubus.replay.plot import check_plot
    from gpubus.replay.workload import inflated

    source = pods or jobs
    if source is None or (pods and jobs):
        raise UsageError("give either --pods, which stay for good, or --jobs, which come and go")
    with_pods = {"--inflate": inflate, "--placements": placements}
    with_jobs = {
        "--schedule": schedule,
        "--quotas": quotas,
        "--checkpoint-seconds": checkpoint_seconds,
    }
    for name, value in (with_pods if jobs else with_jobs).items():
        if value is not None:
            raise UsageError(f"{name} goes with {'--pods' if jobs else '--jobs'}; leave it out")
    reserving = reserve_after_seconds != ServerSettings.reserve_after_s
    for name, given, needs, met in (
        ("--seed", seed != _SEED, "--inflate", inflate),
        ("--reserve-after-seconds", reserving, "--jobs", jobs),
        ("--lend-unguaranteed", lend_unguaranteed, "--quotas", quotas),
        ("--checkpoint-seconds", checkpoint_seconds, "--quotas", quotas),
        ("--gpushare-unit", gpushare_unit != "GiB", "--pods or --quotas", pods or quotas),
    ):
        if given and not met:
            typer.echo(f"gpubus: {name} does nothing without {needs}", err=True)
    policies, table = _policies(policy or [DEFAULT_POLICY]), placements or schedule
    if table and len(policies) > 1:
        name = "--schedule" if jobs else "--placements"
        raise UsageError(f"{name} holds the result of one policy; give only one --policy")
    if plot:
        check_plot(plot)
    for path in filter(None, (table, plot)):
        _check_target(path, (nodes, source, quotas or nodes))
    wanted = _Wanted(policies, source.name, table, plot, output)
    if jobs:
        teams = _Teams(quotas, lend_unguaranteed, checkpoint_seconds, gpushare_unit)
        _replay_jobs(nodes, jobs, reserve_after_seconds, teams, wanted)
    else:
        workload = _workload(nodes, source, gpushare_unit)
        _replay_pods(workload if inflate is None else inflated(workload, inflate, seed), wanted)


def _workload(node_file: Path, path: Path, unit: GpushareUnit) -> "Workload":
    from gpubus.inputs.nodes import load_nodes
    from gpubus.inputs.pods import load_pods
    from gpubus.inputs.unread import say
    from gpubus.replay.workload import asking_by_size, in_file_order, on_these_nodes

    pods = load_pods(path)
    nodes = load_nodes(node_file, cache(partial(asking_by_size, pods, unit)))
    pods, changes = on_these_nodes(nodes, pods, unit)
    for change in changes:
        say(path, change)
    if not pods:
        raise UsageError(f"{path} has no pod for these nodes; list one that asks for a GPU")
    return in_file_order(nodes, pods, unit)


def _replay_pods(workload: "Workload", wanted: _Wanted) -> None:
    from gpubus.replay.plot import save_plot
    from gpubus.replay.report import print_summaries, write_placements
    from gpubus.replay.run import run

    runs = _each_policy(wanted.policies, len(workload.jobs), partial(run, workload))
    summaries = [each.summary for each in runs.values()]
    if wanted.table:
        write_placements(wanted.table, workload.jobs, runs[wanted.policies[0]].placements)
    if wanted.plot:
        save_plot(wanted.plot, {name: each.curve for name, each in runs.items()}, wanted.title)
    if wanted.output == "table":
        print_summaries(summaries)
    else:
        print_data({"items": summaries}, wanted.output)


def _replay_jobs(
    node_file: Path, path: Path, reserve_after_s: float, teams: _Teams, wanted: _Wanted
) -> None:
    from consumers.placement.policies import make_policy
    from gpubus.inputs.jobs import load_jobs
    from gpubus.inputs.nodes import load_nodes
    from gpubus.inputs.quotas import load_quotas
    from gpubus.inputs.unread import say
    from gpubus.replay.cluster import Cluster
    from gpubus.replay.plot import save_waits_plot
    from gpubus.replay.report import print_waits, write_schedule
    from gpubus.replay.teams import counting_memory, play_teams, warnings_for
    from gpubus.replay.timeline import Checkpoints, History
    from gpubus.replay.waits import summarize
    from gpubus.replay.workload import in_file_order

    jobs, quotas = load_jobs(path), load_quotas(teams.quotas) if teams.quotas else []
    size_needed = counting_memory(quotas, teams.gpushare_unit)
    nodes = load_nodes(node_file, lambda model: size_needed)
    if any(node.taints for node in nodes):
        say(node_file, "a jobs file has no tolerations, so every job may use the tainted nodes")
        nodes = [replace(node, taints=()) for node in nodes]
    gpus = in_file_order(nodes, []).capacity
    for warning in warnings_for(quotas, jobs, teams.gpushare_unit):
        typer.echo(f"gpubus: {warning}", err=True)
    saving = Checkpoints(teams.checkpoint_s) if teams.checkpoint_s else None

    def play(policy: PolicyName, advance: Callable[[], None]) -> list[History]:
        cluster = Cluster(nodes, make_policy(policy), reserve_after_s=reserve_after_s)
        cluster.view.quotas.lend_unguaranteed = teams.lend_unguaranteed
        return play_teams(cluster, jobs, quotas, saving, advance, teams.gpushare_unit)

    plays = _each_policy(wanted.policies, len(jobs), play)
    summaries = [summarize(name, histories, gpus) for name, histories in plays.items()]
    if wanted.table:
        write_schedule(wanted.table, plays[wanted.policies[0]])
    if wanted.plot:
        save_waits_plot(wanted.plot, plays, wanted.title)
    if wanted.output == "table":
        print_waits(summaries)
    else:
        print_data({"items": summaries}, wanted.output)


def _each_policy(
    policies: Sequence[PolicyName], steps: int, run: Callable[[PolicyName, Callable[[], None]], _T]
) -> dict[str, _T]:
    """Run them in turn, each with a bar on a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        return {
            name: run(name, partial(bar.advance, bar.add_task(name, total=steps)))
            for name in policies
        }


def _policies(given: Sequence[str]) -> list[PolicyName]:
    known = {str(name): name for name in _POLICIES}
    words = dict.fromkeys(word.strip() for each in given for word in each.split(","))
    if unknown := [word for word in words if word not in known]:
        raise UsageError(f"--policy {unknown[0][:40]!r} is not known; use {', '.join(known)}")
    return [known[word] for word in words]


def _check_target(path: Path, inputs: Sequence[Path]) -> None:
    """Refuse an output that cannot be written before the run, which can be long."""
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"cannot write {path}; name a file in a folder that exists")
    if path.resolve() in map(Path.resolve, inputs):
        raise UsageError(f"{path} is an input and would be overwritten; name another file")
