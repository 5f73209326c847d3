"""`make demo`: shares, a pod that waits, a gang and two teams, on a local stack."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.launch import LaunchedStack, launched_stack
from pipeline.errors import GpubusError

EXAMPLES = Path(__file__).parent
WORKLOAD_PODS = 9
Pods = list[dict[str, Any]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bus", choices=["memory", "kafka"], default="memory")
    bus = parser.parse_args().bus
    os.chdir(EXAMPLES.parent)
    with (
        tempfile.TemporaryDirectory(prefix="gpubus-demo-") as folder,
        launched_stack(Path(folder), f"--bus={bus}") as stack,
    ):
        for scene in (shares, a_waiting_pod, a_gang, two_teams):
            print(f"\n== {scene.__doc__}")
            scene(stack)
    print(f"\nThat was the real kube-scheduler, simulated GPUs and the {bus} bus.")
    print("To try your own pods, follow docs/tutorial.md.")


def shares(stack: LaunchedStack) -> None:
    """Nine pods share five GPUs, and gpubus measures what each one really uses."""
    kubectl(stack, "apply -f examples/workload.yaml")
    wait_for(stack, "every pod's use", lambda pods: sum(map(measured, pods)) == WORKLOAD_PODS)
    gpubus(stack, "top node")
    gpubus(stack, "top pod")


def a_waiting_pod(stack: LaunchedStack) -> None:
    """One more pod does not fit, and gpubus says what would start it."""
    kubectl(stack, "apply -f examples/too-big.yaml")
    wait_for(stack, "a pod to be turned away", lambda pods: count(pods, state="waiting") == 1)
    gpubus(stack, "why finetune")
    kubectl(stack, "delete pod finetune")


def a_gang(stack: LaunchedStack) -> None:
    """A gang needs both T4s. It takes neither until it can have both."""
    kubectl(stack, "apply -f examples/training-gang.yaml")
    wait_for(stack, "the gang", lambda pods: count(pods, gang="resnet", state="waiting") == 2)
    gpubus(stack, "queue")
    kubectl(stack, "delete statefulset embed")
    wait_for(stack, "its start", lambda pods: count(pods, gang="resnet", state="booked") == 2)
    gpubus(stack, "top pod -l job-name=resnet")


def two_teams(stack: LaunchedStack) -> None:
    """Team vision borrows what team speech leaves unused, and then gives it back."""
    kubectl(stack, "delete deployment llm")
    kubectl(stack, "apply -f examples/team-quotas.yaml")
    kubectl(stack, "apply -n vision -f examples/team-work.yaml")
    wait_for(stack, "the loan", lambda pods: count(pods, namespace="vision", state="booked") == 4)
    gpubus(stack, "quota")
    kubectl(stack, "apply -n speech -f examples/team-work.yaml")
    wait_for(stack, "its end", lambda pods: count(pods, namespace="speech", state="booked") == 2)
    gpubus(stack, "quota")


def kubectl(stack: LaunchedStack, line: str) -> None:
    print(f"\n$ kubectl {line}")
    print(stack.kubectl(*line.split()), end="", flush=True)


def gpubus(stack: LaunchedStack, line: str) -> None:
    print(f"\n$ gpubus {line}", flush=True)
    places = [f"--server={stack.info.server}", f"--kubeconfig={stack.info.kubeconfig}"]
    subprocess.run([sys.executable, "-m", "gpubus", *line.split(), *places], check=True, timeout=60)


def measured(pod: dict[str, Any]) -> bool:
    return any(gpu["used_mib"] for gpu in pod["gpus"])


def count(pods: Pods, **fields: str) -> int:
    return sum(all(pod[key] == value for key, value in fields.items()) for pod in pods)


def wait_for(stack: LaunchedStack, what: str, done: Callable[[Pods], bool]) -> None:
    deadline = time.monotonic() + 90
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while time.monotonic() < deadline:
        with direct.open(f"{stack.info.server}/v1/pods", timeout=30) as answer:
            if done(json.load(answer)["items"]):
                return
        time.sleep(0.3)
    gpubus(stack, "top pod -A")
    raise GpubusError(f"gave up waiting for {what}")


if __name__ == "__main__":
    try:
        main()
    except GpubusError as error:
        sys.exit(f"demo: {error}")
