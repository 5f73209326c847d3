"""Prints the cards that have room, the roomiest first.

python examples/free_cards.py http://127.0.0.1:8080
"""

import asyncio
import sys

from gpubus import GpubusError, ServerClient


async def main(url: str) -> None:
    cards = [
        (gpu.free_mib, node.name, gpu.index)
        for node in await ServerClient(url).nodes()
        for gpu in node.gpus
        if gpu.free_mib and gpu.healthy and gpu.cordon is None and not node.refusal
    ]
    for free_mib, node, index in sorted(cards, reverse=True):
        print(f"{node} GPU {index}: {free_mib} MiB free")


if __name__ == "__main__":
    try:
        asyncio.run(main(*sys.argv[1:]))
    except GpubusError as error:
        sys.exit(str(error))
