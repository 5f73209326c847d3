"""The `gpubus` command with its fence taken out: the control that the campaign must fail."""

from unittest.mock import AsyncMock, patch

from benchmarks.chaos.probed import main

if __name__ == "__main__":
    with patch("consumers.leadership.leader.fence", AsyncMock()):
        main()
