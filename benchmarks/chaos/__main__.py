"""Injects faults under load, and audits the cluster throughout. docs/chaos.md has the checks."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.chaos.campaign import run_campaign
from benchmarks.chaos.plan import LANES
from benchmarks.chaos.settings import Settings
from benchmarks.chaos.teams import TEAMS
from gpubus.cli.running import run_until_signal
from pipeline.errors import GpubusError

_INTERRUPTED = 130


def main() -> None:
    settings, status = _parse(), _INTERRUPTED
    folder = Path(tempfile.mkdtemp(prefix="gpubus-chaos-"))

    async def run() -> None:
        nonlocal status
        try:
            report = await run_campaign(settings, folder)
        except GpubusError as error:
            print(f"The cluster did not start: {error}", file=sys.stderr)
            status = 1
            return
        print(report.text())
        status = int(bool(report.unsafe() or report.missed()))

    try:
        run_until_signal(run, "info")
    finally:
        for data in ("etcd", "kafka") if status else ("",):
            shutil.rmtree(folder / data, ignore_errors=True)
        if status:
            print(f"The logs are in {folder}", file=sys.stderr)
    sys.exit(status)


def _parse() -> Settings:
    default = Settings()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    numbers = {
        "--seed": ("seed", "decides the faults and their order"),
        "--faults": ("faults", "at least so many, and one of each kind"),
        "--pods": ("pods", "at least so many"),
        "--preemptions": (
            "preemptions",
            "at least so many, and a large one of each kind for every 40",
        ),
        "--gangs": ("gangs", "at least so many"),
        "--requeues": ("requeues", "at least so many Jobs are evicted and start again"),
        "--teams": ("teams", f"so many of the {len(TEAMS)} teams have a quota or a Team"),
        "--minutes": ("minutes", "stop waiting for those counts then, and report any as missed"),
        "--pods-per-second": ("pods_per_s", "the rate of arrivals, a gang counting as one"),
        "--calm-seconds": ("calm_s", "without faults, before the first"),
        "--spell-seconds": (
            "spell_s",
            "without faults, after the last; with 0 memory is not checked",
        ),
    }
    for flag, (name, text) in numbers.items():
        value, text = getattr(default, name), f"{text} (default %(default)s)"
        parser.add_argument(flag, dest=name, type=_count, default=value, metavar="N", help=text)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=list(LANES),
        default=(),
        metavar="KIND",
        help=f"inject only these, one at a time: {', '.join(LANES)}",
    )
    parser.add_argument(
        "--chart-timing", action="store_true", help="a Lease of 15 s and a bind deadline of 5 s"
    )
    controls = parser.add_mutually_exclusive_group()
    for flag in ("--without-fence", "--with-leak"):
        controls.add_argument(flag, action="store_true", help="a control, which should fail")
    args = parser.parse_args()
    if not args.pods_per_s:
        parser.error("--pods-per-second: give at least 1")
    if args.teams > len(TEAMS):
        parser.error(f"--teams: give at most {len(TEAMS)}")
    return Settings(
        **{name: getattr(args, name) for name, _ in numbers.values()},
        only=tuple(args.only),
        fenced=not args.without_fence,
        leaky=args.with_leak,
        lease_s=15 if args.chart_timing else default.lease_s,
        bind_deadline_s=5 if args.chart_timing else default.bind_deadline_s,
    )


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


if __name__ == "__main__":
    main()
