"""The entry point of the command, and of `python -m gpubus`."""

import gc
import sys

from gpubus import _LIBRARY


def main() -> None:
    gc.disable()  # Imports make no garbage. The runner turns it on again after them.
    sys.path.insert(0, _LIBRARY)  # Our `agents`, whatever else is installed under that name.
    from gpubus.cli import main as command

    command.main()


if __name__ == "__main__":
    main()
