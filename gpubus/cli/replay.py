"""`gpubus replay`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated, TypeVar, get_args

import typer
from msgspec.structs import replace
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from consumers.placement.policies import make_policy
from consumers.state.joined import ViewSettings
from gpubus.cli.options import GpushareUnitFlag, flag
from gpubus.cli.output import Output, Report
from gpubus.inputs.jobs import load_jobs
from gpubus.inputs.nodes import load_nodes
from gpubus.inputs.pods import load_pods
from gpubus.inputs.quotas import load_quotas
from gpubus.inputs.unread import say
from gpubus.render.format import printable
from gpubus.replay.cluster import Cluster
from gpubus.replay.plot import check_plot, save_plot, save_waits_plot
from gpubus.replay.report import draw_summaries, draw_waits, write_placements, write_schedule
from gpubus.replay.run import run
from gpubus.replay.teams import counting_memory, play_teams, warnings_for
from gpubus.replay.timeline import Checkpoints, History
from gpubus.replay.waits import summarize
from gpubus.replay.workload import Workload, asking_by_size, in_file_order, inflated, on_these_nodes
from gpubus.server_settings import ServerSettings
from pipeline.errors import UsageError
from pipeline.manifests import GpushareUnit
from pipeline.request import DEFAULT_POLICY, PolicyName
from pipeline.teams import read_moment

_POLICIES: tuple[PolicyName, ...] = get_args(PolicyName)
_SEED = 42
_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class ReplayFlags:
    nodes: Annotated[Path, flag("nodes", "Node YAML, or an openb node CSV.")]
    pods: Annotated[
        Path | None, flag("pods", "`kubectl get pods -A -o json`, or an openb pod CSV.")
    ] = None
    jobs: Annotated[Path | None, flag("jobs", "A CSV of jobs, to play through time.")] = None
    policy: Annotated[
        list[str] | None,
        flag(
            "policy",
            f"{', '.join(_POLICIES)}. Repeat it, or join with commas, to compare several.",
            show_default=DEFAULT_POLICY,
            metavar="NAME",
        ),
    ] = None
    inflate: Annotated[
        float | None,
        flag(
            "inflate",
            "Shuffle, and repeat or drop pods until they ask for this times the GPUs, such as 1.3.",
            min=0.01,
            max=10,
        ),
    ] = None
    seed: Annotated[int, flag("seed", "For --inflate.", min=0, max=2**32)] = _SEED
    placements: Annotated[
        Path | None, flag("placements", "Write each pod's node and cards to this CSV.")
    ] = None
    schedule: Annotated[
        Path | None, flag("schedule", "Write where and when each pod of --jobs ran to this CSV.")
    ] = None
    reserve_after_seconds: Annotated[
        float, flag("reserve-after-seconds", "For --jobs, as for `gpubus serve`.", min=0)
    ] = ServerSettings.reserve_after_s
    quotas: Annotated[
        Path | None, flag("quotas", "For --jobs: Teams, Queues or quotas, as kubectl takes them.")
    ] = None
    start: Annotated[
        str | None,
        flag(
            "start",
            "For a Team's windows: the date of the jobs' second 0, such as 2027-03-01T00:00:00Z.",
            show_default="1970-01-01T00:00:00Z",
            metavar="TIME",
        ),
    ] = None
    lend_unguaranteed: Annotated[
        bool, flag("lend-unguaranteed", "For --quotas, as for `gpubus serve`.")
    ] = False
    checkpoint_seconds: Annotated[
        int | None, flag("checkpoint-seconds", "An evicted job has saved its work so often.", min=1)
    ] = None
    plot: Annotated[Path | None, flag("plot", "Save a plot: *.png, *.svg or *.pdf.")] = None
    gpushare_unit: GpushareUnitFlag = "GiB"
    output: Output = "table"


def replay(flags: ReplayFlags) -> Report:
    """Show what a policy would do with these pods, or these jobs through time, on these nodes."""
    pods, jobs, quotas = flags.pods, flags.jobs, flags.quotas
    source = pods or jobs
    if source is None or (pods and jobs):
        raise UsageError("give either --pods, which stay for good, or --jobs, which come and go")
    with_pods = {"--inflate": flags.inflate, "--placements": flags.placements}
    with_jobs = {
        "--schedule": flags.schedule,
        "--quotas": quotas,
        "--checkpoint-seconds": flags.checkpoint_seconds,
    }
    for name, value in (with_pods if jobs else with_jobs).items():
        if value is not None:
            raise UsageError(f"{name} goes with {'--pods' if jobs else '--jobs'}; leave it out")
    reserving = flags.reserve_after_seconds != ServerSettings.reserve_after_s
    for name, given, needs, met in (
        ("--seed", flags.seed != _SEED, "--inflate", flags.inflate),
        ("--reserve-after-seconds", reserving, "--jobs", jobs),
        ("--lend-unguaranteed", flags.lend_unguaranteed, "--quotas", quotas),
        ("--checkpoint-seconds", flags.checkpoint_seconds, "--quotas", quotas),
        ("--start", flags.start, "--quotas", quotas),
        ("--gpushare-unit", flags.gpushare_unit != "GiB", "--pods or --quotas", pods or quotas),
    ):
        if given and not met:
            typer.echo(f"gpubus: {name} does nothing without {needs}", err=True)
    policies = _policies(flags.policy or [DEFAULT_POLICY])
    table = flags.placements or flags.schedule
    if table and len(policies) > 1:
        name = "--schedule" if jobs else "--placements"
        raise UsageError(f"{name} holds the result of one policy; give only one --policy")
    if flags.plot:
        check_plot(flags.plot)
    for path in filter(None, (table, flags.plot)):
        _check_target(path, (flags.nodes, source, quotas or flags.nodes))
    return (_replay_jobs if jobs else _replay_pods)(source, policies, flags)


def _workload(node_file: Path, path: Path, unit: GpushareUnit) -> Workload:
    pods = load_pods(path)
    nodes = load_nodes(node_file, cache(partial(asking_by_size, pods, unit)))
    pods, changes = on_these_nodes(nodes, pods, unit)
    for change in changes:
        say(path, change)
    if not pods:
        raise UsageError(f"{path} has no pod for these nodes; list one that asks for a GPU")
    return in_file_order(nodes, pods, unit)


def _replay_pods(path: Path, policies: Sequence[PolicyName], flags: ReplayFlags) -> Report:
    workload = _workload(flags.nodes, path, flags.gpushare_unit)
    if flags.inflate is not None:
        workload = inflated(workload, flags.inflate, flags.seed)
    runs = _each_policy(policies, len(workload.jobs), partial(run, workload))
    summaries = [each.summary for each in runs.values()]
    if flags.placements:
        write_placements(flags.placements, workload.jobs, runs[policies[0]].placements)
    if flags.plot:
        save_plot(flags.plot, {name: each.curve for name, each in runs.items()}, path.name)
    return Report({"items": summaries}, lambda page: draw_summaries(page, summaries))


def _replay_jobs(path: Path, policies: Sequence[PolicyName], flags: ReplayFlags) -> Report:
    jobs, quotas = load_jobs(path), load_quotas(flags.quotas) if flags.quotas else []
    size_needed = counting_memory(quotas, flags.gpushare_unit)
    nodes = load_nodes(flags.nodes, lambda model: size_needed)
    if any(node.taints for node in nodes):
        say(flags.nodes, "a jobs file has no tolerations, so every job may use the tainted nodes")
        nodes = [replace(node, taints=()) for node in nodes]
    gpus = in_file_order(nodes, []).capacity
    saving = Checkpoints(flags.checkpoint_seconds) if flags.checkpoint_seconds else None
    if (start_s := read_moment(flags.start) if flags.start else 0) is None:
        raise UsageError("--start is no time; write it with its zone, as in 2027-03-01T00:00:00Z")

    def cluster(policy: PolicyName) -> Cluster:
        unit, lend = flags.gpushare_unit, flags.lend_unguaranteed
        settings = ViewSettings(gpushare_unit=unit, lend_unguaranteed=lend)
        after_s = flags.reserve_after_seconds
        return Cluster(nodes, make_policy(policy), settings, reserve_after_s=after_s)

    def play(policy: PolicyName, advance: Callable[[], None]) -> list[History]:
        return play_teams(cluster(policy), jobs, quotas, saving, advance, start_s)

    if flags.quotas:
        for warning in warnings_for(cluster("binpack"), quotas, jobs, start_s):
            typer.echo(printable(f"gpubus: {warning}"), err=True)
    plays = _each_policy(policies, len(jobs), play)
    summaries = [summarize(name, histories, gpus) for name, histories in plays.items()]
    if flags.schedule:
        write_schedule(flags.schedule, plays[policies[0]])
    if flags.plot:
        save_waits_plot(flags.plot, plays, path.name)
    return Report({"items": summaries}, lambda page: draw_waits(page, summaries))


def _each_policy(
    policies: Sequence[PolicyName], steps: int, run: Callable[[PolicyName, Callable[[], None]], _T]
) -> dict[str, _T]:
    """Run them in turn, each with a bar on a terminal."""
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
