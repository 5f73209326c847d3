"""A reader of the manual, at a shell that has the variables which `gpubus up` prints."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import Command
from tests.support.servers import until

EXAMPLES = Path(__file__).parents[2] / "examples"
_CHANGING = {
    "…": ".*",
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(?::\d\d)?": r"\d{4}-\d\d-\d\d[ T][\d:]+",
    r"(?<![\w.-])(?:\d+[smhd])+\b": r"(?:\d+[smhd])+",
}
"""What a page shows, and what may stand there in another run: anything, a time, or an age."""


def _pattern(shown):
    pieces = re.split("(" + "|".join(_CHANGING) + ")", " ".join(shown.split()))
    return "".join(
        next((new for old, new in _CHANGING.items() if re.fullmatch(old, piece)), re.escape(piece))
        for piece in pieces
    )


def has_lines(said, shown):
    """Whether each shown line was printed. A page may wrap one line into several."""
    lines = [" ".join(each.split()) for each in said.splitlines()]
    begun = ""
    for each in shown:
        begun += f" {each}"
        if any(re.fullmatch(_pattern(begun), line) for line in lines):
            begun = ""
    return not begun


class Reader:
    """Works in an empty folder that has the checkout's `examples`."""

    def __init__(self, stack, monkeypatch, capsys, folder):
        self.stack = stack
        self.command = Command(monkeypatch, capsys, folder, stack.info.kubeconfig)
        programs = (Path(stack.info.kubectl).parent, Path(sys.executable).parent)
        monkeypatch.setenv("PATH", os.pathsep.join([*map(str, programs), os.environ["PATH"]]))
        monkeypatch.setenv("GPUBUS_DIR", str(stack.folder))
        monkeypatch.setenv("KUBECACHEDIR", str(stack.folder / "kubectl-cache"))
        monkeypatch.setenv("COLUMNS", "300")
        monkeypatch.setenv("BROWSER", "true")  # The program that does nothing.
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        (folder / "examples").symlink_to(EXAMPLES)
        monkeypatch.chdir(folder)

    async def run(self, line, status=0):
        """What it printed, on both streams."""
        if re.fullmatch(r"gpubus [\w ./:=,-]+", line):  # In this process, which is far cheaper.
            said = await self.command(line.removeprefix("gpubus "), status, printing=True)
            return said + self.command.err
        shell = ["bash", "-e", "-o", "pipefail", "-c", line]
        options = {"capture_output": True, "text": True, "timeout": 120}
        done = await asyncio.to_thread(subprocess.run, shell, **options)
        assert done.returncode == status, f"{line}: {done.stderr}"
        return done.stdout + done.stderr

    async def sees(self, line, *shown, status=0):
        """Run it until it prints these lines, since the server may not have heard of a pod yet."""
        tries = []

        async def there():
            try:
                tries.append(await self.run(line, status))
            except AssertionError as error:
                tries.append(str(error))
                return False
            return has_lines(tries[-1], shown)

        try:
            await until(there, every=0.3)
        except AssertionError:
            parts = (f"$ {line}", tries[0], "And at the last try:", tries[-1], "Expected:", *shown)
            pytest.fail("\n".join(parts), pytrace=False)
        return tries[-1]

    @contextlib.asynccontextmanager
    async def beside(self, line, *shown):
        """Start a command that goes on until Ctrl-C. Yields what it printed up to these lines."""
        log = Path("beside.log")
        with log.open("w") as file:
            process = subprocess.Popen(["bash", "-c", f"exec {line}"], stdout=file, stderr=file)
        try:
            await until(lambda: process.poll() is not None or has_lines(log.read_text(), shown))
            assert process.poll() is None, log.read_text()
            yield log.read_text()
        finally:
            process.send_signal(signal.SIGINT)
            await asyncio.to_thread(process.wait, 60)

    def apply(self, *manifests):
        listing = {"apiVersion": "v1", "kind": "List", "items": manifests}
        self.stack.kubectl("apply", "-f", "-", stdin=json.dumps(listing))

    async def running(self, pods):
        async def so_many():
            items = (await self.command.json("top pod -A"))["items"]
            started = (await self.run("kubectl get pods -A")).count(" Running ")
            return started == pods <= len(items)

        await until(so_many, every=0.3)

    async def clear(self):
        kinds = "deploy,rs,sts,job,pod,quota,teams,elasticquotas.scheduling.x-k8s.io"

        async def empty():
            await self.run(f"kubectl delete {kinds} --all -A --wait=false")
            return not (await self.command.json("top pod -A"))["items"]

        await until(empty, every=0.3)
