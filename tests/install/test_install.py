"""The package as users install it, away from the checkout. `make test-install` runs this."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpubus.local.process import Child
from gpubus.stack_file import STACK_FILE, read_stack_file
from tests.support.manifests import pod
from tests.support.servers import until

CHECKOUT = Path(__file__).parents[2]


def run(*command, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "venv")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_gpubus_up_schedules_a_pod(source, tmp_path):
    pip, gpubus = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/gpubus"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", CHECKOUT)
        run(pip, "install", f"{next(tmp_path.glob('gpubus-*.whl'))}[local]")
    else:
        run(pip, "install", f"gpubus[local] @ git+file://localhost{CHECKOUT}")
    folder = tmp_path / ".gpubus"
    with Child("up", [gpubus, "up"], tmp_path) as up:
        await until(lambda: up.exit_code is not None or (folder / STACK_FILE).exists(), 900)
        assert up.exit_code is None, up.log.read_text()
        stack = read_stack_file(folder)
        kubectl = (stack.kubectl, f"--kubeconfig={stack.kubeconfig}", f"--cache-dir={tmp_path}")
        run(*kubectl, "apply", "-f-", stdin=json.dumps(pod("web", mem=4096)))
        run(*kubectl, "wait", "--for=condition=Ready", "pod/web")
        assert "default/web" in run(gpubus.with_name("kubectl-gpubus"), "top", "node", "-ojson")
        run(gpubus, "doctor")
        up.send(signal.SIGTERM)
        await up.finish()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("first", ["gpubus", "openai-agents"])
def test_it_lives_beside_openai_agents(first, tmp_path):
    pip, python, gpubus = (tmp_path / "venv/bin" / name for name in ("pip", "python", "gpubus"))
    sources = {"gpubus": CHECKOUT, "openai-agents": "openai-agents"}
    for source in (sources.pop(first), *sources.values()):
        run(pip, "install", "--no-compile", source)
    ours, theirs = "from gpubus import *", "from agents import Agent; Agent(name='a')"
    for program in (f"{ours}; {theirs}", f"{theirs}; {ours}"):
        run(python, "-c", program)
    assert "--kafka" in run(gpubus, "agent", "--help")
    run(pip, "uninstall", "--yes", first)
    run(python, "-c", theirs if first == "gpubus" else f"{ours}; import agents.agent")
