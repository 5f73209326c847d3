"""`gpubus.__all__`, its page and its examples."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import gpubus
import pipeline.routing
from gpubus.local.process import HOST, free_port
from tests.support.manifests import pod
from tests.support.world import World, card
from tests.watch.test_watch import serving

ROOT = Path(__file__).parents[2]


def test_every_name_is_there_and_on_the_page():
    page = (ROOT / "docs/python.md").read_text()
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    assert [getattr(gpubus, name).__name__ for name in gpubus.__all__] == gpubus.__all__
    assert set(gpubus.__all__) - words == set()


def test_every_name_and_method_on_the_page_is_there():
    rows = re.findall(r"(?m)^\|.*", (ROOT / "docs/python.md").read_text())
    code = " ".join(re.findall(r"`([^`]+)`", " ".join(rows)))
    classes = [each for each in map(gpubus.__getattr__, gpubus.__all__) if isinstance(each, type)]
    known = {
        *gpubus.__all__,
        *pipeline.routing.__all__,
        *(n for each in classes for n in dir(each)),
    }
    shown = set(re.findall(r"\b[A-Z][a-z]\w+|\w+(?=\()", code))
    assert len(shown) > 35
    assert shown - known - {"ValueError"} == set()


async def example(port):
    command = [sys.executable, ROOT / "examples/free_cards.py", f"http://{HOST}:{port}"]
    return await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, timeout=120
    )


async def test_the_example_lists_the_cards_with_room():
    world = World()
    world.add_node("a", 8000, card(9000, fault="Xid 79"))
    world.schedule(pod(mem=3000))
    world.add_node("b", 6000)
    async with serving(world) as served:
        done = await example(served.port)
    assert done.stdout == "b GPU 0: 6000 MiB free\na GPU 0: 5000 MiB free\n", done.stderr
    assert (await example(free_port())).stderr.startswith("no answer from")
