"""Counts how many more shares of each size would fit on some nodes, beside one notebook.

python examples/what_fits.py gpubus/local/nodes.yaml
"""

import sys
from itertools import count
from typing import Any

from gpubus import ClusterSnapshot, GpubusError


def share(name: str, mib: int) -> dict[str, Any]:
    container = {"name": "main", "resources": {"limits": {"nvidia.com/gpumem": mib}}}
    return {"metadata": {"name": name}, "spec": {"containers": [container]}}


def main(node_file: str) -> None:
    snapshot = ClusterSnapshot.from_file(node_file)
    [notebook] = snapshot.place(share("notebook", 8192))
    print(f"The notebook goes to {notebook.node}.")
    for mib in (8192, 20480):
        snapshot.fork()
        for placed in count():
            [pod] = snapshot.place(share(f"share-{placed}", mib))
            if pod.node is None:
                print(f"{placed} of {mib} MiB fit. The next lacks {pod.lacking}.")
                break
        snapshot.revert()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except GpubusError as error:
        sys.exit(str(error))
