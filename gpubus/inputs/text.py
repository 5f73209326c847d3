"""Reading a user's file as text."""

from json import detect_encoding
from pathlib import Path

from pipeline.errors import UsageError

MAX_FILE_BYTES = 64 * 2**20


def read_text(path: Path, limit: int = MAX_FILE_BYTES, *, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that PowerShell's `>` writes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise UsageError(f"{path} is over the limit of {limit // 2**20} MiB; trim it")
        return data.decode(detect_encoding(data), errors)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error
