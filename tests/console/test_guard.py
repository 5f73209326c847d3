"""Who may read the console, and what it costs the server."""

import asyncio
import os
import re
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import aiohttp
import pytest

from gpubus.client.discovery import Access
from gpubus.console import readings
from gpubus.stack_file import STACK_FILE, StackInfo
from pipeline.errors import GpubusError
from pipeline.events import encode
from tests.console.canned import console_of
from tests.support.servers import until


async def status(url, method="GET", **headers):
    sent = {name.replace("_", "-"): value for name, value in headers.items()}
    async with aiohttp.request(method, url, headers=sent) as reply:
        assert "frame-ancestors 'none'" in reply.headers["Content-Security-Policy"]
        return reply.status


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, 200),
        ({"Host": "localhost:9000"}, 200),
        ({"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "document"}, 200),
        ({"Host": "example.com"}, 403),
        ({"Host": "localhost.example.com"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "same-site", "Sec_Fetch_Dest": "empty"}, 403),
        ({"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "iframe"}, 403),
    ],
)
async def test_only_its_own_pages_and_links_reach_it(address, headers, expected):
    assert await status(f"{address}queue", **headers) == expected


async def test_nothing_is_given_without_the_secret(server, address, tmp_path):
    root = f"http://{urlsplit(address).netloc}"
    async with console_of(server, tmp_path) as other:
        paths = [
            "/",
            "/queue",
            "/use.csv",
            "/é/",
            urlsplit(other).path,
            urlsplit(address).path[:-2] + "/",
        ]
    assert {await status(root + path) for path in paths} == {403}
    assert await status(address, "POST") == 405
    assert not server.calls


async def test_tabs_share_one_read_and_an_unchanged_page_is_not_sent(server, address, monkeypatch):
    monkeypatch.setattr(readings, "_SLOWEST", 10**6)
    monkeypatch.setattr(readings, "_REST", 10**9)
    monkeypatch.setattr(readings, "OFTEN_S", 0)
    clock = SimpleNamespace(time=time.time, monotonic=lambda: server.calls["queue"])
    monkeypatch.setattr(readings, "time", clock)  # Only the server's work on the queue takes time.
    await status(f"{address}queue")
    for calls in (2, 3):  # Now that the server seems slow, only a reload asks it again.
        await status(f"{address}queue", Sec_Fetch_Mode="navigate")
        await asyncio.gather(*(status(f"{address}queue") for _ in range(5)))
        assert server.calls["queue"] == calls
    async with aiohttp.request("GET", f"{address}queue") as reply:
        assert await status(f"{address}queue", If_None_Match=reply.headers["ETag"]) == 304


async def test_it_does_not_turn_to_another_cluster_when_the_local_stack_ends(tmp_path):
    info = StackInfo(kubeconfig="", server="http://stack", kafka=None, kubectl="", faults="")
    (tmp_path / STACK_FILE).write_bytes(encode(info))
    access = Access(None, None, tmp_path)
    assert (await access.server()).url == "http://stack"
    (tmp_path / STACK_FILE).unlink()
    with pytest.raises(GpubusError, match="no local stack is running in"):
        await access.server()


async def test_the_command_keeps_the_secret_out_of_the_browsers_arguments(server, tmp_path):
    told, browser = tmp_path / "told", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$@" > {told}.new && mv {told}.new {told}\n')
    browser.chmod(0o700)
    command = [sys.executable, "-m", "gpubus", "ui", f"--server={server.url}"]
    env = os.environ | {"BROWSER": str(browser)}
    ui = await asyncio.create_subprocess_exec(*command, env=env, stdout=asyncio.subprocess.PIPE)
    try:
        address = re.fullmatch(r"The console is at (\S+)\n", (await ui.stdout.readline()).decode())[
            1
        ]
        await until(told.exists)
        file = Path(told.read_text().strip().removeprefix("file://"))
        assert address in file.read_text()
        assert file.parent.stat().st_mode & 0o077 == 0
        assert await status(address) == 200
    finally:
        ui.send_signal(signal.SIGTERM)
        assert await ui.wait() == 0
    assert not file.exists()
