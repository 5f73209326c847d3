"""Plays one trace for `fair_order`, with the code of whichever checkout runs this file.

It is given a jobs file and a load, and prints the allocation and when each job ended.
"""

import json
import sys
from pathlib import Path
from unittest import mock

from benchmarks import queue_waits
from gpubus.inputs.jobs import load_jobs
from gpubus.inputs.nodes import GpuSpec, NodeSpec
from gpubus.replay.waits import summarize
from pipeline.request import DEFAULT_POLICY


def main() -> None:
    jobs = load_jobs(Path(sys.argv[1]))
    cards = (GpuSpec(model="V100", memory_mib=32768, reserved_mib=0),) * queue_waits.WIDTH
    names = (node.name for node in queue_waits.nodes_for(jobs, int(sys.argv[2])))
    nodes = [NodeSpec(name=name, gpus=cards) for name in names]
    with mock.patch.object(queue_waits, "summarize", wraps=summarize) as summed:
        summary = queue_waits.measure(jobs, nodes, DEFAULT_POLICY)
    ends = [each.runs[-1].end_s if each.ended else None for each in summed.call_args.args[1]]
    print(json.dumps({"gpus": summary.gpus, "allocated": summary.allocated_percent, "ends": ends}))


if __name__ == "__main__":
    main()
