"""The README, the tutorial and the examples, run on one stack as a reader would run them."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.command import Command
from tests.support.servers import until

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
NODE_FILES = (ROOT / "gpubus/local/nodes.yaml", EXAMPLES / "nodes/mig.yaml")
NODES = [node for path in NODE_FILES for node in yaml.safe_load(path.read_text())["nodes"]]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Reader:
    """A shell in a folder that has `examples`, with the variables that `gpubus up` prints."""

    def __init__(self, stack, command):
        self.stack, self.command = stack, command

    async def run(self, line):
        if re.fullmatch(r"gpubus [\w ./:=,-]+", line):  # In this process, which is far cheaper.
            return await self.command(line.removeprefix("gpubus "))
        options = {"capture_output": True, "text": True, "timeout": 120}
        done = await asyncio.to_thread(subprocess.run, ["bash", "-c", line], **options)
        assert done.returncode == 0, f"{line}: {done.stderr}"
        return done.stdout

    async def sees(self, line, shown=()):
        """Look until each shown line is there. `…` stands for anything."""
        wanted = [".*".join(map(re.escape, " ".join(each.split()).split("…"))) for each in shown]
        said = ""

        async def there():
            nonlocal said
            try:
                said = await self.run(line)
            except AssertionError as error:  # The server may not have heard of the pod yet.
                said = str(error)
                return False
            lines = [" ".join(each.split()) for each in said.splitlines()]
            return all(any(re.fullmatch(want, each) for each in lines) for want in wanted)

        try:
            await until(there, every=0.5)
        except AssertionError:
            pytest.fail(f"$ {line}\n{said}\nThe page shows:\n" + "\n".join(shown))

    async def follow(self, page, *, compare):
        """Returns how many commands and manifests it ran."""
        ran = 0
        for language, block in FENCED.findall(page.read_text()):
            if language == "yaml" and "\nkind: " in block:
                self.take(block)
                ran += 1
            for line, shown in commands(language, block):
                if line.startswith("gpubus up"):
                    assert line == "gpubus up"  # The stack is that, so other flags are not tried.
                elif line.startswith("gpubus"):
                    await self.sees(line, shown if compare else ())
                else:
                    await self.run(line)
                ran += 1
        return ran

    def take(self, manifest):
        """One that is headed by a file's name is that file. Any other is applied."""
        if not (named := re.match(r"# (\S+\.yaml)\n", manifest)):
            self.stack.kubectl("apply", "-f", "-", stdin=manifest)
        elif (file := Path(named[1])).exists():
            assert [*yaml.safe_load_all(manifest)] == [*yaml.safe_load_all(file.read_text())]
        else:
            file.write_text(manifest)

    async def clear(self):
        kinds = "deploy,rs,sts,job,pod,teams,elasticquotas.scheduling.x-k8s.io"

        async def empty():
            await self.run(f"kubectl delete {kinds} --all -A --wait=false")
            return not (await self.command.json("top pod -A"))["items"]

        await until(empty, every=0.5)


def commands(language, block):
    """A block's `gpubus` and `kubectl` commands, each with the output that is shown under it."""
    steps = block.splitlines() if language == "sh" else re.split(r"(?m)^\$ ", block)[1:]
    for step in filter(None, steps):
        line, *shown = step.splitlines()
        line = line.partition(" #")[0].strip().removeprefix(".venv/bin/")
        if line.startswith(("gpubus ", "kubectl ")):
            yield line, [each for each in shown if each.strip()]


@pytest.fixture
async def reader(stack, monkeypatch, capsys, tmp_path):
    command = Command(monkeypatch, capsys, tmp_path, stack.info.kubeconfig)
    command.setenv("GPUBUS_DIR", str(stack.folder))
    command.setenv("COLUMNS", "120")
    programs = (Path(stack.info.kubectl).parent, Path(sys.executable).parent, os.environ["PATH"])
    command.setenv("PATH", os.pathsep.join(map(str, programs)))
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    stack.kubectl("cordon", "mig")  # The pages are written for the default nodes.
    yield (made := Reader(stack, command))
    await made.clear()


async def test_the_tutorial(reader):
    page = ROOT / "docs/tutorial.md"
    assert await reader.follow(page, compare=True) > page.read_text().count("\n$ ") > 10


async def test_the_readme(reader):
    assert await reader.follow(ROOT / "README.md", compare=False) >= 2


async def test_every_example_starts(reader):
    rounds = [
        {"team-quotas": 0, "team-work": 4, "training-gang": 2},
        {"workload": 9},
        {"teams": 0, "too-big": 1, "first-share": 1, "notebook": 1},
        {"vllm": 2},
        {"mig": 2},
    ]
    assert {name for each in rounds for name in each} == {p.stem for p in EXAMPLES.glob("*.yaml")}
    for files in rounds:
        await reader.clear()
        if "mig" in files:
            await reader.run("kubectl uncordon mig")
        await reader.run("kubectl apply" + "".join(f" -f examples/{name}.yaml" for name in files))

        async def running(pods=sum(files.values())):  # noqa: B008
            return (await reader.run("kubectl get pods")).count(" Running ") == pods

        await until(running, every=0.5)
        if "vllm" in files:
            await reader.sees("gpubus serving", ["vllm vLLM - 2/2 … 2x45%", "http:8000"])
