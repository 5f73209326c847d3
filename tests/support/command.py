"""Runs the `gpubus` command in the test's own process, away from this machine's settings."""

import asyncio
import json
import os
import sys

import pytest

from gpubus.cli.main import main


class Command:
    def __init__(self, monkeypatch, capsys, home, kubeconfig):
        for name in [name for name in os.environ if name.startswith(("GPUBUS_", "KUBE"))]:
            monkeypatch.delenv(name)
        for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"HOME": home, "KUBECONFIG": kubeconfig, "COLUMNS": 80}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("GPUBUS_DIR", str(home))
        self.setenv, self._monkeypatch, self._capsys = monkeypatch.setenv, monkeypatch, capsys

    async def __call__(self, line, status=0, *, printing=False):
        """What it printed: its error, if it is meant to fail without `printing` a result."""
        self._monkeypatch.setattr(sys, "argv", ["gpubus", *line.split()])
        self._capsys.readouterr()
        code = await asyncio.to_thread(_exit_status)
        out, err = self._capsys.readouterr()
        self.err = err
        failed = status and not printing
        assert (code, out if failed else "") == (status, ""), err
        return err if failed else out

    async def words(self, line):
        text = await self(line)
        assert max(map(len, text.splitlines())) <= 80
        return " ".join(text.split())

    async def json(self, line):
        return json.loads(await self(f"{line} -o json"))


def _exit_status():
    with pytest.raises(SystemExit) as end:
        main()
    return end.value.code or 0
