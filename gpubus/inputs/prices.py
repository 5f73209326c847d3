"""The price of a GPU-hour for each model, from a CSV table or a YAML mapping."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import partial
from itertools import islice
from pathlib import Path

import yaml

from gpubus.inputs.table import read_rows
from gpubus.inputs.text import read_text
from gpubus.inputs.yaml_events import events
from pipeline.errors import UsageError
from pipeline.models import closest, words

_MAX_BYTES, _MAX_ROWS, _LONGEST_MODEL = 2**20, 1000, 200
_CURRENCY = r"[$€£¥₹]|[A-Z]{3}"
_PRICE = re.compile(
    rf"({_CURRENCY})? ?\+?(\d{{0,9}})(?:([.,])(\d{{1,17}}))?([eE][-+]?\d\d?)? ?({_CURRENCY})?",
    re.ASCII,
)


class Prices:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._prices: dict[frozenset[str], tuple[str, float]] = {}
        self.currency = ""
        rows = list(islice(_rows(path), _MAX_ROWS + 1))
        if len(rows) > _MAX_ROWS:
            raise UsageError(f"{path} has over {_MAX_ROWS:,} prices; keep those of your models")
        if not rows:
            raise UsageError(f"{path} has no prices; add a row for each model, such as H100,2.50")
        commas = any("," in text for _, _, text in rows)
        for where, model, text in rows:
            if len(model) > _LONGEST_MODEL:
                raise UsageError(f"{where}: {model[:40]!r}... is too long; write a model's name")
            price, key = self._price(where, text, commas=commas), words(model)
            if not key and model != "*":
                raise UsageError(f"{where}: {model[:40]!r} names no model; write * for all others")
            if self._prices.setdefault(key, (model, price))[1] != price:
                raise UsageError(f"{where}: {model[:60]} has a second price; keep one")

    def of(self, model: str | None) -> float | None:
        """The price in the most specific row whose words are all in the model's name."""
        fitting = [self._prices[row] for row in closest(self._prices, model or "")]
        if len({price for _, price in fitting}) > 1:
            rows = " and ".join(row for row, _ in fitting)
            raise UsageError(f"{self._path}: {rows} both fit {model}; add a row of that very name")
        return fitting[0][1] if fitting else None

    def strays(self, models: Iterable[str | None]) -> dict[str, str]:
        """Each row that fits none of the models, with the nearest model that has no row but `*`."""
        names = {model: words(model) for model in sorted(set(filter(None, models)))}
        rows = {key: row for key, (row, _) in self._prices.items() if key}
        lacking = [m for m, name in names.items() if not any(key <= name for key in rows)]
        return {
            row: max(lacking, key=partial(_likeness, key))
            for key, row in rows.items()
            if lacking and not any(key <= name for name in names.values())
        }

    def _price(self, where: str, text: str, *, commas: bool) -> float:
        match = _PRICE.fullmatch(" ".join(text.split()))
        if not match or not (match[2] or match[4]):
            raise UsageError(
                f"{where}: the price is {text[:40]!r}; write a number such as 2.50, "
                "with no thousands separator"
            )
        before, whole, mark, fraction, exponent, after = match.groups("")
        if len(fraction) == 3 and 0 < int(whole or 0) < 1000 and commas and not exponent:
            raise UsageError(
                f"{where}: {text} can be read in two ways; "
                f"write {whole}{fraction} or {whole}{mark}{fraction}0"
            )
        currency = before or after
        if currency and self.currency not in ("", currency):
            raise UsageError(f"{where}: {currency} is a second currency; give all prices in one")
        self.currency = currency or self.currency
        return float(f"{whole or 0}.{fraction or 0}{exponent}")


def _rows(path: Path) -> Iterator[tuple[str, str, str]]:
    text = read_text(path, _MAX_BYTES)
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        for row in read_rows(path, text, ("model", "price")):
            yield row.where, row.text("model"), row.text("price")
        return
    cure = "write a line for each model, such as H100: 2.50"
    text = re.sub(r"(?m)^( *)\*(?= *:)", r"\1'*'", text)  # To YAML a bare * begins an alias.
    try:
        deque(events(text), maxlen=0)  # Raises if the text is beyond the limits.
        # Nodes, unlike a dict, keep a model that is named twice, and a name such as 4090 as text.
        root = yaml.compose(text, yaml.CSafeLoader)
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML ({str(error)[:300]}); {cure}") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} is no mapping; {cure}")
    for key, value in root.value if root else ():
        where = f"{path} line {key.start_mark.line + 1}"
        if not (isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode)):
            raise UsageError(f"{where} is not a model and its price; {cure}")
        yield where, key.value.strip(), value.value


def _likeness(row: frozenset[str], model: str) -> float:
    """How alike they are, word by word, since a row may leave out most of a name."""
    name = words(model)
    return sum(max((SequenceMatcher(None, a, b).ratio() for b in name), default=0) for a in row)
