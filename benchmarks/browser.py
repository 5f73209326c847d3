"""The Chromium on PATH, for the console's tests and its benchmark."""

import contextlib
import os
import shutil
from collections.abc import AsyncIterator

from playwright.async_api import Browser, async_playwright

from pipeline.errors import GpubusError

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
)


@contextlib.asynccontextmanager
async def chromium(*flags: str) -> AsyncIterator[Browser]:
    if not (path := next(filter(None, map(shutil.which, _NAMES)), None)):
        raise GpubusError("no chromium is on PATH; install it, as with apt-get install chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=path,
            args=[*_OFFLINE, *flags],
            chromium_sandbox=os.geteuid() != 0,  # It does not start as root with its sandbox.
        )
        async with browser:
            yield browser
