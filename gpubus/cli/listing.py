"""`-l` and `--sort-by`, for the commands that list things."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any, TypeVar

from gpubus.cli.options import flag
from gpubus.cli.output import Report
from gpubus.render.grid import Page
from pipeline.errors import UsageError
from pipeline.kube.selectors import LabelSelector, Requirement

T = TypeVar("T")
Columns = Mapping[str, Callable[[T], str | float | None]]
"""What a table can be sorted by. Texts rise, figures fall, and what is unknown comes last."""

NAMES: Columns[Any] = {"name": attrgetter("name"), "namespace": attrgetter("namespace")}
_KUBECTL_KEYS = {
    ".metadata.name": "name",
    ".metadata.namespace": "namespace",
    ".metadata.creationtimestamp": "age",
    ".lasttimestamp": "time",
    ".spec.nodename": "node",
    ".spec.priority": "priority",
    ".status.phase": "status",
    "memory": "used",
}
_KEY, _VALUE = r"[A-Za-z0-9][-\w./]*", r"[-\w.]*"
_TERM = re.compile(
    rf"!\s*(?P<absent>{_KEY})|(?P<key>{_KEY})"
    rf"(?:\s*(?P<sign>==|=|!=|>|<)\s*(?P<value>{_VALUE})"
    r"|\s+(?P<word>in|notin)\s*\((?P<values>[-\w.,\s]*)\))?",
    re.ASCII,
)
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn"}
_OPERATORS |= {">": "Gt", "<": "Lt", "": "Exists"}


def read_selector(text: str) -> LabelSelector:
    terms = []
    for part in re.split(r",(?![^()]*\))", text) if text.strip() else ():
        if not (term := _TERM.fullmatch(part.strip())):
            raise UsageError(
                f"-l: cannot read {part[:60]!r}; write it as app=llm, app!=llm, "
                "'app in (a,b)', app or '!app', and join several with commas"
            )
        operator = _OPERATORS[term["sign"] or term["word"] or ""]
        values = tuple(map(str.strip, (term["values"] or term["value"] or "").split(",")))
        terms.append(
            Requirement(term["absent"], "DoesNotExist")
            if term["absent"]
            else Requirement(term["key"], operator, values)
        )
    return LabelSelector(match_expressions=tuple(terms))


SortBy = Annotated[
    str, flag("sort-by", "A column. Names rise, and figures fall.", metavar="COLUMN")
]


@dataclass(frozen=True, kw_only=True)
class ListFlags:
    selector: Annotated[
        str, flag("selector", "Only those with these labels, such as app=llm.", "-l")
    ] = ""
    sort_by: SortBy = ""

    def check(self, columns: Columns[Any], name: str | None = None) -> None:
        """Refuse wrong usage before anything is read."""
        if name and self.selector:
            raise UsageError("a name and -l each choose what is shown; give one of them")
        read_selector(self.selector)
        self.sorted([], columns)

    def matching(self, items: Iterable[T], labels: Callable[[T], Mapping[str, str]]) -> list[T]:
        selector = read_selector(self.selector)
        return [item for item in items if selector.matches(labels(item))]

    def sorted(self, items: Iterable[T], columns: Columns[T]) -> list[T]:
        if not self.sort_by:
            return list(items)
        word = self.sort_by.lower().strip("{} ")
        if word not in columns:
            word = _KUBECTL_KEYS.get(word, _KUBECTL_KEYS.get(f".{word}", word.replace("_", "-")))
        if word not in columns:
            raise UsageError(
                f"--sort-by: {self.sort_by[:60]!r} is no column here; use {', '.join(columns)}"
            )

        def rank(item: T) -> tuple[bool, Any]:
            value = columns[word](item)
            return value is None, value if isinstance(value, str) else -(value or 0)

        return sorted(items, key=rank)

    def report(self, data: object, shown: int, draw: Callable[[Page], None]) -> Report:
        """If `-l` left nothing to show, the table says so, and not that nothing is there."""

        if self.selector and not shown:
            return Report(data, lambda page: page.say(f"Nothing matches -l {self.selector}."))
        return Report(data, draw)
