"""The `gpubus` command with a small leak: the control that the memory check must fail."""

from unittest.mock import patch

from benchmarks.chaos.probed import main
from consumers.state.view import View

_LEAKED: dict[str, bytes] = {}
_pod_gone = View.pod_gone


def _leak(view: View, uid: str) -> None:
    """About 500 bytes a pod, with its UID and its place in the table."""
    _LEAKED[uid] = bytes(350)
    _pod_gone(view, uid)


if __name__ == "__main__":
    with patch.object(View, "pod_gone", _leak):
        main()
