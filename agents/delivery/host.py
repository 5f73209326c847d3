"""The node's own files, seen through a mount. Every call blocks."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_MAX_LINKS = 40


@dataclass(frozen=True)
class Host:
    root: Path

    def __truediv__(self, path: str | PurePosixPath) -> Path:
        """Where a path of the node is for us. A link such as /var/run must not lead out of it."""
        found, left, links = PurePosixPath("/"), list(PurePosixPath(path).parts), 0
        while left:
            part = left.pop(0)
            step = found.parent if part == ".." else found / part
            if not (own := self.root / step.relative_to("/")).is_symlink():
                found = step
            elif (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
            else:
                left[:0] = own.readlink().parts
        return self.root / found.relative_to("/")
