"""The server of this checkout, or of another, on one rig, and the ratios between them."""

import argparse
import contextlib
import json
import os
import statistics
import sys
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import rig
from benchmarks.audit import Json
from benchmarks.meters import quiet
from benchmarks.progress import PODS
from gpubus.local.process import HOST, Child, free_port
from pipeline.request import SCHEDULER_NAME

OURS, AGAINST = "gpubus", "against"
SCHEDULER = "kube-scheduler"
_PYTHON = ".venv/bin/python"


def parse(
    parser: argparse.ArgumentParser, usual: Sequence[str] = (), others: Sequence[str] = ()
) -> argparse.Namespace:
    """Adds `--against` and `--arms`. Gives `arms` as the Python that runs each."""
    add = parser.add_argument
    add("--against", type=Path, metavar="PATH", help="another checkout, with a .venv")
    add("--arms", nargs="+", choices=(OURS, AGAINST, *usual, *others))
    args = parser.parse_args()
    if args.against and not (args.against / _PYTHON).exists():
        parser.error(f"{args.against / _PYTHON} is missing; run `make .venv/.local` there")
    arms = args.arms or (OURS, *([AGAINST] if args.against else []), *usual)
    if AGAINST in arms and not args.against:
        parser.error(f"the arm `{AGAINST}` needs a checkout; give --against PATH")
    args.arms = {
        arm: args.against.resolve() / _PYTHON if arm == AGAINST else Path(sys.executable)
        for arm in arms
    }
    del args.against
    return args


class Server(NamedTuple):
    child: Child
    url: str
    config: Json
    """Of its kube-scheduler."""


@contextlib.asynccontextmanager
async def serving(
    cluster: rig.Rig, python: Path, kafka: str, nodes: int, *flags: str, webhook: bool = True
) -> AsyncIterator[Server]:
    """A server that has heard from all nodes."""
    plane, folder, port, tls_port = cluster.plane, cluster.folder, free_port(), free_port()
    url, config = f"http://{HOST}:{port}", folder / "scheduler.json"
    # Without -P, Python would take gpubus from the current folder.
    serve = [str(python), "-P", "-m", "gpubus", "serve", *flags]
    serve += [f"--kafka={kafka}", f"--kubeconfig={plane.kubeconfig}", f"--port={port}"]
    wire = [str(python), "-P", str(Path(__file__).with_name("wiring.py")), url, str(config)]
    if webhook:
        serve += [f"--tls-cert-file={plane.cert_file}", f"--tls-key-file={plane.key_file}"]
        for command in serve, wire:
            command.append(f"--webhook-port={tls_port}")
    alone = os.environ | {"GPUBUS_LEADER_ELECT": "false"}  # `rig.ALONE`, as any checkout takes it.
    with Child(OURS, serve, folder, alone) as child:
        await child.wait_until(partial(rig.all_alive, url, nodes))
        with Child("wiring", wire, folder) as wiring:
            await wiring.finish()
        yield Server(child, url, json.loads(config.read_text()))


@contextlib.asynccontextmanager
async def scheduling(cluster: rig.Rig, config: Json, *others: Child) -> AsyncIterator[list[Child]]:
    """Starts kube-scheduler. Gives all processes, at rest, once it has bound a plain pod."""
    spec = {"schedulerName": SCHEDULER_NAME, "containers": [{"name": "main", "image": "none"}]}
    uids = await cluster.create(PODS, [{"metadata": {"name": "probe"}, "spec": spec}])
    with cluster.plane.scheduler_from(SCHEDULER, config) as scheduler:

        async def has_bound() -> bool:
            probe = await cluster.client.read_pod("default", "probe", uids["probe"])
            return bool(probe and probe.spec.node_name)

        await scheduler.wait_until(has_bound)
        await quiet(children := [scheduler, *cluster.children, *others])
        yield children


def medians(runs: Sequence[Json]) -> Json:
    """Of each figure, however deep."""
    return {
        name: medians([run[name] for run in runs])
        if isinstance(first, dict)
        else round(statistics.median(run[name] for run in runs), 3)
        for name, first in runs[0].items()
    }


def ratios(ours: Json, theirs: Json) -> Json:
    """Of each figure that both have. For CPU that is only the sum of all processes."""
    found = {}
    for name in (name for name in ours if name in theirs):
        a, b = (e["all"] if isinstance(e, dict) else e for e in (ours[name], theirs[name]))
        if isinstance(a, float) and b > 0:
            found[name] = round(a / b, 4)
    return found


def compared(arms: dict[str, Json]) -> Json:
    """The arms, and this checkout's ratios to each of the others."""
    others = [arm for arm in arms if arm != OURS and OURS in arms]
    return arms | {f"{OURS} / {arm}": ratios(arms[OURS], arms[arm]) for arm in others}


def tell(what: str, run: Json) -> Json:
    """Shows a run as it ends, so that an interrupted benchmark leaves its figures."""
    print(f"{what}: {json.dumps(medians([run]))}", file=sys.stderr, flush=True)
    return run
