"""The CPU time of `gpubus replay` for a job trace, on all of its nodes and on two thirds."""

import argparse
import json
from pathlib import Path

from benchmarks import rig
from benchmarks.arms import compared, parse
from benchmarks.commands import cpu_seconds

_CROWDED = 0.66


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a folder with a nodes.csv and a jobs.csv")
    args = parse(parser)
    header, *nodes = (args.trace / "nodes.csv").read_text().splitlines(keepends=True)
    with rig.scratch() as folder:
        (folder / "jobs.csv").symlink_to((args.trace / "jobs.csv").resolve())
        for count in len(nodes), round(_CROWDED * len(nodes)):
            (folder / "nodes.csv").write_text(header + "".join(nodes[:count]))
            took = {}
            for arm, python in args.arms.items():
                cpu_seconds(python, "replay --help", folder)  # It writes the bytecode.
                used = cpu_seconds(python, "replay --nodes nodes.csv --jobs jobs.csv", folder)
                took[arm] = {"cpu_s": round(used, 1)}
            print(json.dumps({"nodes": count} | compared(took)), flush=True)


if __name__ == "__main__":
    main()
