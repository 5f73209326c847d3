"""Columns and keys that nothing reads: a likely mistake is refused, and any other is named."""

import re
import sys
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from functools import cache, lru_cache
from pathlib import Path

from gpubus.render.format import printable
from pipeline.errors import UsageError
from pipeline.manifests import RESOURCES

_MOST_NAMES = 1000
_GPU_NAMES = (*RESOURCES, "nos.nebuly.com/gpu-memory", "nvidia/gpu", "gpu", "gpus", "gpumem")
_COUNT = "(n|no|num|number|total)(of)?"
_EACH = "(req|requests?|requested|limits?|perpod)?"
_MEMBER = "(pod|replica|worker|node|machine|inst|instance|task)"
_SYNONYMS = {
    "pods": rf"{_COUNT}{_MEMBER}s?|{_MEMBER}s?(count|num|s)|(gang|world)size|parallelism",
    "team": r"(team|namespace|ns|tenant|group|project|queue|vc|account|org|department)(name|id)?",
    "user": r"(user|person|owner|submitter)(name|id)?",
    "gpu_milli": rf"milligpus?|(gpu)?(share|frac|fraction|percent|pct)|(gpumem|vram)[a-z]*{_EACH}",
    "gpu_spec": r"(gpu|card|accelerator)s?(type|model|name|product|kind)s?",
    "cpu_milli": rf"({_COUNT}|plan|milli)?(v?cpus?|cores)(m|num|count|cores)?{_EACH}",
    "memory_mib": rf"(plan)?(mem|memory|ram)([kmg]i?b?|bytes)?{_EACH}",
    "gpu_memory_mib": r"((gpu|card)mem|vram)[a-z]*",
    "resources": r"limits|requests|gpus?",
    "namespace": r"ns|team",
}
"""What others call a name of ours, in lower case and with nothing between the words."""
_UNITS = {
    "gpu_milli": "thousandths of a card",
    "cpu_milli": "thousandths of a core",
    "memory_mib": "MiB",
    "gpu_memory_mib": "MiB",
}


def refuse_mistakes(where: str, given: Collection[str], known: tuple[str, ...]) -> None:
    """Raises UsageError for a name that seems to stand for a known one which is not given."""
    if len(given) > _MOST_NAMES:
        raise UsageError(
            f"{where} has over {_MOST_NAMES:,} columns or keys; delete the unused ones"
        )
    for name in given:
        if name not in known and (meant := _meant(name[:80], known)) and meant not in given:
            unit = f", in {_UNITS[meant]}" if meant in _UNITS else ""
            raise UsageError(
                f"{where}: {name[:80]} is not read, and seems to stand for {meant}; "
                f"give it as {meant}{unit}, or delete it"
            )


def refuse_misspelt_resources(where: str, names: Collection[str]) -> None:
    """Raises UsageError for a resource that seems to be a misspelt CPU, memory or GPU."""
    refuse_mistakes(where, names, ("cpu", "memory"))
    for name in names:
        # Other vendors' names differ from NVIDIA's by little, so this match is a closer one.
        if name.lower().endswith(RESOURCES) or _nearest(name[:80], _GPU_NAMES, 0.88):
            raise UsageError(
                f"{where}: {name[:80]} is not a GPU resource; use one of {', '.join(RESOURCES)}"
            )


@lru_cache(maxsize=4096)
def _meant(name: str, known: tuple[str, ...]) -> str | None:
    for each in known:
        if each in _SYNONYMS and re.fullmatch(_SYNONYMS[each], _letters(name)):
            return each
    # One wrong letter is a large part of a short name.
    return _nearest(name, known, 0.8 if len(name) > 4 else 0.75)


@lru_cache(maxsize=4096)
def _nearest(name: str, known: tuple[str, ...], cutoff: float) -> str | None:
    names = {_letters(each): each for each in known}
    return next(map(names.get, get_close_matches(_letters(name), names, 1, cutoff)), None)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def say_unused(path: Path, what: str, names: Iterable[str]) -> None:
    if found := [name[:80] for name in dict.fromkeys(names)]:
        more = f" and {len(found) - 12} more" if found[12:] else ""
        say(path, f"these {what} are not used: {', '.join(found[:12])}{more}")


def say(path: Path, text: str) -> None:
    """Print a remark on standard error, only once however often the file is read."""
    _say(path.absolute(), printable(f"gpubus: {path}: {text}"))


@cache
def _say(path: Path, line: str) -> None:
    print(line, file=sys.stderr)
