import pytest

from gpubus.console import node_watch, readings
from tests.console.canned import canned_api, console_of


@pytest.fixture
async def server():
    async with canned_api() as api:
        yield api


@pytest.fixture(autouse=True)
def unpaced(monkeypatch):
    """A console reads everything afresh for each page, and waits for it."""
    monkeypatch.setattr(readings, "_SLOWEST", 0)
    monkeypatch.setattr(readings, "_FIRST_S", 60)
    monkeypatch.setattr(readings, "_PATIENCE_S", 60)
    monkeypatch.setattr(node_watch, "OFTEN_S", 0.05)
    monkeypatch.setattr(node_watch, "_SILENCE_S", 600)


@pytest.fixture
async def address(server, tmp_path):
    async with console_of(server, tmp_path) as found:
        yield found
