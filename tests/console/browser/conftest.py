import pytest
from playwright.async_api import expect

from benchmarks.browser import chromium

_PATIENCE_MS = 60_000
expect.set_options(timeout=_PATIENCE_MS)


@pytest.fixture
async def page():
    """A script's error, or a break of the content security policy, fails the test."""
    async with chromium() as browser:
        tab = await browser.new_page(viewport={"width": 1440, "height": 900})
        tab.set_default_timeout(_PATIENCE_MS)
        tab.errors = []
        tab.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.on("console", lambda said: "Policy" in said.text and tab.errors.append(said.text))
        yield tab
        assert tab.errors == []
