"""An OAUTHBEARER token in a file that something else keeps fresh."""

from pathlib import Path

from aiokafka.abc import AbstractTokenProvider


class TokenFile(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> str:
        """Raises OSError, which a client treats as a failed connection."""
        words = self._path.read_text("utf-8-sig", "replace").split()
        if len(words) != 1:
            raise OSError(f"{self._path} does not hold one token")
        return words[0]

    async def token(self) -> str:
        """Asked for at each new connection."""
        return self.read()
