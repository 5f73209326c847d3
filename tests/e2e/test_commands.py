"""The demo, the benchmark, and how a stack ends."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.launch import launched_stack

ROOT = Path(__file__).parents[2]


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT, text=True, timeout=200)


def test_the_demo_shows_shares_a_pod_that_waits_a_gang_and_a_loan():
    words = " ".join(python("examples/demo.py").split())
    assert "A10 16384/23028 0% default/notebook" in words
    assert "notebook mixed 0 16384Mi 1638Mi" in words
    assert "1 H100 80GB HBM3 19639 21321 MiB short" in words
    assert "Ask for 21321 MiB less (nvidia.com/gpumem: 19639): it then starts on mixed." in words
    assert "default/resnet (gang of 2)" in words
    assert "Booked: 29820 MiB." in words
    assert "vision/budget MiB 40000 80000 80000 40000 -" in words
    assert "speech/budget MiB 40000 80000 40000 - -" in words


def test_the_trace_benchmark_on_a_small_trace(tmp_path):
    (tmp_path / "n.csv").write_text("sn,cpu_milli,memory_mib,gpu,model\na,8000,8192,2,P100\n")
    rows = [
        "whole,1000,64,1,1000",
        "x,1000,64,1,500",
        "y,1000,64,1,250",
        "cpu,1000,64,0,0",
        "late,1000,64,1,300",
    ]
    (tmp_path / "p.csv").write_text(
        "\n".join(["name,cpu_milli,memory_mib,num_gpu,gpu_milli", *rows])
    )
    flags = ["--nodes=n.csv", "--pods=p.csv", "--quiet-seconds=1"]
    report = json.loads(python("-m", "benchmarks.live_trace", tmp_path, *flags))
    assert (report["bound"], report["waiting"], report["gpu_allocation_percent"]) == (4, 1, 87.5)


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name
)
def test_a_stack_on_an_existing_broker_leaves_no_process_behind(tmp_path, kafka_settings, number):
    flags = [f"--kafka={kafka_settings.address}", f"--topic-prefix={kafka_settings.topic_prefix}"]
    with launched_stack(tmp_path, *flags, "--policy=spread") as stack:
        assert "--policy=spread" in psutil.Process(stack.pid("server")).cmdline()
        assert stack.info.kafka == kafka_settings.address
        children = psutil.Process(stack.process.pid).children(recursive=True)
        sockets = [c for child in children for c in child.net_connections() if c.status == "LISTEN"]
        assert (len(children), {c.laddr.ip for c in sockets}) == (7, {"127.0.0.1"})
        stack.process.send_signal(number)
        assert stack.process.wait(60) == (-9 if number == signal.SIGKILL else 0)
        _, left = psutil.wait_procs(children, timeout=10)
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
    assert (tmp_path / "stack.json").exists() == (number == signal.SIGKILL)
