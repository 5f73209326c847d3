"""python -m benchmarks.judge.remedies: see docs/judge.md."""

import argparse
import sys

from benchmarks.judge.remedies.cases import draw
from benchmarks.judge.remedies.report import Tally, account
from benchmarks.judge.remedies.runs import in_process, live


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.judge.remedies", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, action="append", default=[], help="print this case")
    add("--cases", type=int, default=1000, metavar="N", help="with a remedy (default: 1000)")
    add("--first", type=int, default=0, metavar="SEED", help="the first of their seeds")
    add("--live", action="store_true", help="each on a local stack of its own")
    options = parser.parse_args()
    tally, run = Tally(), live if options.live else in_process
    # Where too few answers have a remedy, the run still ends, and fails.
    for seed in options.seed or range(options.first, options.first + 3 * options.cases):
        tally.add(seed, result := run(draw(seed)))
        if options.seed:
            print(account(result), end="\n\n", flush=True)
        elif result.findings:
            print(f"--seed {seed}: {': '.join(result.findings[0])}", flush=True)
        if tally.followed == options.cases:
            break
    if options.seed:
        return int(bool(tally.failed))
    print(tally.totals())
    return int(bool(tally.failed) or tally.followed < options.cases)


if __name__ == "__main__":
    sys.exit(main())
