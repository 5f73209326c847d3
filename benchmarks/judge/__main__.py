"""python -m benchmarks.judge: see docs/judge.md."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from benchmarks.judge.compare import compare
from benchmarks.judge.generator import generate
from benchmarks.judge.in_process import run_in_process
from benchmarks.judge.live import run_live
from benchmarks.judge.named import NAMED
from benchmarks.judge.player import PATIENCE_S, Outcome
from benchmarks.judge.show import story, totals
from benchmarks.judge.tree_generator import generate_flood, generate_tree

FAMILIES = {"flat": generate, "trees": generate_tree, "floods": generate_flood}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.judge", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="print this named case; `named` runs them all")
    add("--seed", type=int, action="append", default=[], help="print this generated case")
    add("--cases", type=int, default=500, metavar="N", help="so many of a family (default: 500)")
    add("--family", choices=FAMILIES, help="of seeds (default: all, or flat with --seed or --live)")
    add("--first", type=int, default=0, metavar="SEED", help="the first of their seeds")
    add("--live", type=int, nargs="?", const=0, metavar="N", help="on a local stack; N is --cases")
    add("--server-from", type=Path, metavar="PATH", help="live, with the server of this checkout")
    add("--patience", type=float, default=PATIENCE_S, metavar="SECONDS", help="of a live run")
    add("--stories", action="store_true", help="print every case that has a finding")
    options = parser.parse_args()
    if unknown := set(options.names) - {*NAMED, "named"}:
        parser.error(f"no case is named {min(unknown)}; choose among {', '.join(NAMED)}")
    python = options.server_from and options.server_from.resolve() / ".venv/bin/python"
    if python and not python.exists():
        parser.error(f"{python} is missing; run `make .venv/.local` in that checkout")

    family = FAMILIES[options.family or "flat"]
    cases = [*map(family, options.seed), *(NAMED[n] for n in options.names if n in NAMED)]
    chosen = bool(cases)
    if "named" in options.names:
        cases += NAMED.values()
    elif not chosen:
        seeds = range(options.first, options.first + (options.live or options.cases))
        one = options.family or python or options.live is not None
        cases += (each(seed) for each in ([family] if one else FAMILIES.values()) for seed in seeds)
    reached, found = Counter[str](), dict[str, list[str]]()

    def done(outcome: Outcome) -> None:
        findings = outcome.verdict.findings
        reached.update(outcome.verdict.seen)
        if findings:
            found.setdefault(findings[0].kind, []).append(outcome.case.name)
        if chosen or (findings and options.stories):
            print(story(outcome), end="\n\n", flush=True)
        elif findings:
            print(f"{outcome.case.name}: {findings[0].kind}: {findings[0].text}", flush=True)

    if python:
        cases = [case for case in cases if not case.tree]  # That server may know no teams.
        run_live(cases, done, python=python, patience_s=options.patience)
    elif options.live is None:
        for case in cases:
            done(run_in_process(case))
    else:
        outcomes: list[Outcome] = []
        run_live(cases, outcomes.append, patience_s=options.patience)
        rounds = 0
        for outcome in outcomes:
            compared, differences = compare(outcome)
            rounds += compared
            outcome.verdict.findings += differences
            done(outcome)
        total = sum(len(outcome.record) for outcome in outcomes)
        print(f"{rounds} of {total} rounds were compared with the same round in process.")
    if not chosen:
        print(totals(reached, found, len(cases)))
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
