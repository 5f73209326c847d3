"""Plots of a replay: the GPUs allocated as demand grows, and how long jobs waited."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpubus.replay.run import Curve
from gpubus.replay.timeline import History
from gpubus.replay.waits import BIG_GPUS, hours_waited, scored
from pipeline.errors import GpubusError, UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
_STYLES = (("#0072b2", "-"), ("#d55e00", "--"), ("#6b6b6b", ":"), ("#009e73", "-."))
_CLOSE_UP_FROM = 80
"""Percent arrived. Policies hardly differ while the cluster is emptier than this."""


def check_plot(path: Path) -> None:
    """Refuse before a long run what would fail after it."""
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"cannot tell the format of {path}; end it in {', '.join(_FORMATS)}")
    if find_spec("matplotlib") is None:
        raise GpubusError("a plot needs matplotlib; in the checkout, run pip install '.[plot]'")


def save_plot(path: Path, curves: Mapping[str, Curve], title: str) -> None:
    check_plot(path)
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    end = max(curve.arrived[-1] for curve in curves.values())
    start = _CLOSE_UP_FROM if end >= 100 else 0
    ranked = sorted(curves.items(), key=lambda item: -item[1].allocated[-1])
    for position, (name, (arrived, allocated)) in enumerate(ranked):
        color, dashes = _STYLES[position % len(_STYLES)]
        shown = arrived >= start
        label = f"{name}: {allocated[-1]:.1f}%"
        axes.plot(arrived[shown], allocated[shown], dashes, color=color, linewidth=2, label=label)
    axes.set_title(title, loc="left", parse_math=False)
    axes.set_xlabel("GPUs asked for, % of the cluster")
    axes.set_ylabel("GPUs allocated, % of the cluster")
    axes.margins(x=0)
    axes.legend(loc="lower right", frameon=False)
    _save(figure, path)


def save_waits_plot(path: Path, plays: Mapping[str, Sequence[History]], title: str) -> None:
    """For each policy, the part of the jobs that had to wait longer than each time."""
    check_plot(path)
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), dpi=110, layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", parse_math=False)
    groups = {"All jobs": 0, f"Jobs of {BIG_GPUS} GPUs or more": BIG_GPUS}
    for axes, (group, least) in zip(figure.subplots(1, 2), groups.items(), strict=True):
        for position, (name, histories) in enumerate(plays.items()):
            hours = np.sort(hours_waited([h for h in scored(histories) if h.job.gpus >= least]))
            if len(hours):
                color, dashes = _STYLES[position % len(_STYLES)]
                longer = np.linspace(100, 0, len(hours) + 1)
                label = f"{name}: mean {hours.mean():.2f} h"
                axes.step([0, *hours], longer, dashes, where="post", color=color, label=label)
                axes.legend(loc="upper right", frameon=False)
        axes.set_title(group if axes.lines else f"{group}: none", loc="left", fontsize="medium")
        axes.set(xlabel="Wait, in hours", ylabel="Jobs that waited longer, %", xlim=0, ylim=0)
    _save(figure, path)


def _save(figure: "Figure", path: Path) -> None:
    for axes in figure.axes:
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; check the path") from error
