"""Runs a server that puts pods on the largest cards first, which are often the fastest.

python examples/own_policy.py KUBECONFIG localhost:9092
"""

import asyncio
import contextlib
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpubus import KafkaBus, KafkaSettings, Move, Policy, ServerSettings, serve


class LargeCardsFirst(Policy):
    def node_cost(self, move: Move) -> NDArray[np.float64]:
        """The lowest cost wins, so it is the size of each node's largest card, negated."""
        return np.asarray(-move.usable_mib.max(axis=0), np.float64)


async def main(kubeconfig: str, kafka: str, port: str = "8080") -> None:
    settings = ServerSettings(kubeconfig=Path(kubeconfig), port=int(port), policy=LargeCardsFirst())
    async with contextlib.aclosing(KafkaBus(KafkaSettings(address=kafka))) as bus:
        await serve(settings, bus)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
