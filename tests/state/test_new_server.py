"""What a server's view shows before the bus has ticked."""

import time
import types

from gpubus.parts.scheduling import scheduling
from gpubus.server_settings import ServerSettings
from pipeline.bus.memory import MemoryBus


async def test_it_has_the_true_time():
    before = time.monotonic(), time.time()
    view = scheduling(ServerSettings(), types.SimpleNamespace(), MemoryBus())[0].view
    assert before[0] <= view.now <= time.monotonic()
    assert before[1] - 1 <= view.time_s <= time.time() + 1
