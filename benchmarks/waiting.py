"""What the benchmarks of the queue share: their figures, and how they are judged."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from gpubus.inputs.pods import ListedPod
from gpubus.replay.waits import TraceSummary
from pipeline.kube.objects import Owner
from pipeline.request import DEFAULT_POLICY, PolicyName


class Figures(NamedTuple):
    """Waits are in hours."""

    allocated: float
    mean: float
    big_mean: float
    longest: float
    stuck: int

    @classmethod
    def of(cls, summary: TraceSummary) -> "Figures":
        hours = (
            summary.waits.mean_hours,
            summary.big_waits.mean_hours,
            summary.waits.longest_hours,
        )
        mean, big_mean, longest = (each or 0.0 for each in hours)
        return cls(summary.allocated_percent, mean, big_mean, longest, summary.jobs - summary.ended)

    @classmethod
    def mean_of(cls, runs: Sequence["Figures"]) -> "Figures":
        allocated, mean, big_mean, longest, _ = map(fmean, zip(*runs, strict=True))
        return cls(allocated, mean, big_mean, longest, sum(run.stuck for run in runs))

    def __str__(self) -> str:
        stuck = f", {self.stuck} never ran" if self.stuck else ""
        return (
            f"{self.allocated:.1f}, {self.mean:.2f}, {self.big_mean:.2f}, {self.longest:.1f}{stuck}"
        )


def add_options(parser: argparse.ArgumentParser, loads: tuple[int, ...]) -> None:
    parser.add_argument("--loads", nargs="+", type=int, default=loads, help="in percent")
    parser.add_argument("--policy", default=DEFAULT_POLICY, choices=get_args(PolicyName))
    parser.add_argument("--keep", type=Path, help="a folder for results; those in it are reused")


def kept(folder: Path | None, name: str, play: Callable[[], TraceSummary]) -> Figures:
    return Figures.of(kept_summary(folder, name, play))


def kept_summary(folder: Path | None, name: str, play: Callable[[], TraceSummary]) -> TraceSummary:
    if folder is None:
        return play()
    if not (path := folder / f"{name}.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(play()))
    return msgspec.json.decode(path.read_bytes(), type=TraceSummary)


def ratio(ours: float, theirs: float) -> float:
    """Waits of under a second count as one."""
    return max(ours, 1 / 3600) / max(theirs, 1 / 3600)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def judge(goals: Mapping[str, tuple[float, float]]) -> bool:
    """Prints each figure beside the most that it may be. Says whether any is over it."""
    print()
    print_header("Figure", "Measured", "At most", "Goal")
    for name, (figure, most) in goals.items():
        print_row(name, f"{figure:.3f}", most, "met" if figure <= most else "MISSED")
    return any(figure > most for figure, most in goals.values())


def opted_in(template: ListedPod, annotations: Mapping[str, str]) -> ListedPod:
    """With a controller. One will do for all, as each replacement comes before any other pod."""
    pod, owner = template.pod, Owner(kind="Job", uid="owner", controller=True)
    metadata = replace(pod.metadata, annotations={**annotations}, owner_references=[owner])
    return template._replace(pod=replace(pod, metadata=metadata))
