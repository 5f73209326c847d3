"""What a check says."""

from collections.abc import Collection
from http import HTTPStatus
from typing import Literal, TypeVar

from msgspec import Struct

from gpubus.client.server import DeniedError
from pipeline.errors import GpubusError
from pipeline.kube.client import ApiError

T = TypeVar("T")
Level = Literal["ok", "warning", "problem", "unchecked"]


class Finding(Struct):
    level: Level
    text: str
    cure: str = ""
    check: str = ""


class UncheckedError(Exception):
    """The rest of a check lacks its evidence."""


def known(evidence: T | GpubusError) -> T:
    if isinstance(evidence, GpubusError):
        raise UncheckedError(str(evidence))
    return evidence


def missing(evidence: object) -> bool:
    return isinstance(evidence, ApiError) and evidence.status == HTTPStatus.NOT_FOUND


def denied(error: BaseException | None) -> bool:
    """The reader lacks a right, at the server or on the way to it."""
    if isinstance(error, ApiError):
        return error.status == HTTPStatus.FORBIDDEN
    return error is not None and (isinstance(error, DeniedError) or denied(error.__cause__))


def some(names: Collection[str]) -> str:
    first = ", ".join(sorted(names)[:3])
    return first if len(names) <= 3 else f"{first} and {len(names) - 3} more"
