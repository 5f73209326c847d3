"""The CPU time of each command that only reads, against a small and a large local stack.

python -m benchmarks.commands --against ../released
"""

import argparse
import asyncio
import os
import re
import resource
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import rig
from benchmarks.audit import Json
from benchmarks.launch import launched_stack
from gpubus.client.server import ServerClient
from gpubus.stack_file import StackInfo
from pipeline.events import encode
from pipeline.kube.client import KubeClient

HALVED = ("--version", "top node", "why waiting-0")
"""On the smallest stack, these are to take at most half of the first release's time."""
COMMANDS = (
    *HALVED,
    *("top node --kubeconfig {kubeconfig}", "top node -d", "top node -o json", "top node -o yaml"),
    *("top node node-0", "top pod -A", "top job -A", "jobs -A", "serving -A", "why deploy/llm-0"),
    *("queue", "quota", "plan", "plan -f {folder}/pod.json", "history", "report --by pod", "idle"),
    *("defrag", "drain node-0 --dry-run", "doctor", "doctor --preflight"),
)
_CARDS, _PODS_A_NODE, _SHARE_MIB = 4, 6, 4096
_WITH_PODS = ("/pods", "/jobs", "/deployments")
_SETTLE_S, _COMMAND_S = 900, 300


def _workloads(nodes: int) -> dict[str, list[Json]]:
    """Shares and a model server for each node, pods that fit none, Jobs and a quota, by path."""
    spec = rig.pod("", 1, _SHARE_MIB)["spec"]
    job = {"template": {"spec": spec | {"restartPolicy": "Never"}}}
    job["template"] |= {"metadata": {"annotations": {"sim.gpubus.io/run-seconds": "86400"}}}
    engine = spec | {"containers": [spec["containers"][0] | {"image": "vllm/vllm-openai"}]}

    def server(name: str) -> Json:
        template = {"metadata": {"labels": {"app": name}}, "spec": engine}
        own = {"selector": {"matchLabels": {"app": name}}, "template": template}
        return {"metadata": {"name": name}, "spec": own}

    served = [f"llm-{n}" for n in range(nodes)]
    few, hard = range(max(1, nodes // 10)), {"limits.nvidia.com/gpumem": "1000000000"}
    return {
        "/api/v1/namespaces/default/resourcequotas": [
            {"metadata": {"name": "gpus"}, "spec": {"hard": hard}}
        ],
        "/apis/batch/v1/namespaces/default/jobs": [
            {"metadata": {"name": f"train-{n}"}, "spec": job} for n in few
        ],
        "/apis/apps/v1/namespaces/default/deployments": list(map(server, served)),
        "/api/v1/namespaces/default/services": [
            {"metadata": {"name": name}, "spec": {"clusterIP": "None", "selector": {"app": name}}}
            for name in served
        ],
        "/api/v1/namespaces/default/pods": [
            *(rig.pod(f"share-{n}", 1, _SHARE_MIB) for n in range(nodes * _PODS_A_NODE)),
            *(rig.pod(f"waiting-{n}", 1, 99_999) for n in few),
        ],
    }


async def _fill(stack: StackInfo, nodes: int) -> int:
    """Returns the number of pods, once each is placed or refused."""
    workloads, server = _workloads(nodes), ServerClient(stack.server)
    async with KubeClient.connect(Path(stack.kubeconfig)) as client:
        for path, manifests in workloads.items():
            for manifest in manifests:
                await client.call("POST", path, manifest, timeout_s=60)
    wanted = sum(len(each) for path, each in workloads.items() if path.endswith(_WITH_PODS))
    async with asyncio.timeout(_SETTLE_S):
        while sum(pod.state in ("booked", "waiting") for pod in await server.pods()) < wanted:
            await asyncio.sleep(2)
    return wanted


def cpu_seconds(python: Path, line: str, folder: Path) -> float:
    """With bytecode, as after `pip install`, and with none of this shell's settings."""
    env = {"HOME": str(folder), "GPUBUS_DIR": str(folder), "PATH": os.defpath, "COLUMNS": "120"}
    env["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        [python, "-m", "gpubus", *line.split()],
        cwd=folder,
        env=env,
        capture_output=True,
        text=True,
        timeout=_COMMAND_S,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if not done.stdout:  # doctor prints its findings, and may then fail for them.
        sys.exit(f"`gpubus {line}` failed under {python}: {done.stderr.strip()}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _measure(nodes: int, pythons: Sequence[Path], rounds: int, only: str) -> dict[str, list[float]]:
    """By command, the median for each interpreter. A first round writes the bytecode."""
    medians = {}
    with rig.scratch() as folder:
        cards = [{"model": "Tesla T4"}] * _CARDS
        listed = [{"name": f"node-{n}", "gpus": cards} for n in range(nodes)]
        (folder / "nodes.yaml").write_bytes(encode({"nodes": listed}))
        pod = {"apiVersion": "v1", "kind": "Pod"} | rig.pod("new", 1, _SHARE_MIB)
        (folder / "pod.json").write_bytes(encode(pod))
        with launched_stack(folder, f"--nodes={folder / 'nodes.yaml'}") as stack:
            print(f"\n{nodes} nodes, {asyncio.run(_fill(stack.info, nodes))} pods")
            for command in filter(re.compile(only).search, COMMANDS):
                line = command.format(folder=folder, kubeconfig=stack.info.kubeconfig)
                runs = [[cpu_seconds(p, line, folder) for p in pythons] for _ in range(rounds + 1)]
                own, *other = medians[command] = [
                    statistics.median(each) for each in zip(*runs[1:], strict=True)
                ]
                against = "".join(f"  against {each:5.2f} s: {own / each:.2f}" for each in other)
                print(f"{command:36}{own:5.2f} s{against}", flush=True)
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[10, 500])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the commands that match this pattern")
    parser.add_argument("--against", type=Path, help="another checkout, with a .venv")
    args = parser.parse_args()
    if min(args.rounds, *args.nodes) < 1:
        parser.error("--nodes and --rounds take numbers from 1")
    pythons = [Path(sys.executable)]
    if args.against:
        pythons.append(args.against.absolute() / ".venv/bin/python")
        if not pythons[1].exists():
            parser.error(f"--against: there is no {pythons[1]}; run make demo in that checkout")
    smallest, *_ = [
        _measure(nodes, pythons, args.rounds, args.only) for nodes in sorted(args.nodes)
    ]
    if args.against and smallest.keys() >= set(HALVED):
        worst = max(own / other for own, other in map(smallest.__getitem__, HALVED))
        print(f"\n{', '.join(HALVED)}: at most {worst:.2f} of the other's time.")


if __name__ == "__main__":
    main()
