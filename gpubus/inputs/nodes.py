"""Node files: our YAML, or the node CSV of the openb trace."""

import contextlib
import difflib
import re
from collections.abc import Callable, Hashable
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta, Struct

from gpubus.inputs.boards import links_of
from gpubus.inputs.documents import parsing
from gpubus.inputs.mig_tables import mig_table
from gpubus.inputs.models import KNOWN_MODELS, Model, known_size
from gpubus.inputs.table import Row, read_rows
from gpubus.inputs.text import read_text
from gpubus.inputs.unread import say
from gpubus.inputs.yaml_events import events
from pipeline.errors import UsageError
from pipeline.events import MAX_CARDS, Card, Links, Mode
from pipeline.quantity import MIB, parse_quantity
from pipeline.routing import MODE_LABEL

MAX_NODES = 10_000
_MAX_BYTES = 8 * 2**20
_MAX_MIB, _LONGEST_MODEL = 4 * 2**20, 96
_NOMINAL_MIB = 32768
"""The size given to an unknown card of which only fractions are asked."""
_ENTRIES = (yaml.CollectionStartEvent, yaml.AliasEvent)
_OPENB_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu", "model")
_SIZE_COLUMN = "gpu_memory_mib"
_NODE_NAME = re.compile(
    r"(?=.{1,63}\Z)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
)
_LABEL_PART = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = re.compile(rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_LABEL_PART}", re.ASCII)
_LABEL_VALUE = re.compile(f"({_LABEL_PART})?", re.ASCII)
_CURES = {
    "mode": "write share or observe",
    "mig": "write true or false",
    "dra": "write true or false",
    "memory_mib": "write a whole number of MiB, such as 15360",
    "reserved_mib": "write a whole number of MiB, such as 450",
    "numa": "write the number of a NUMA node, such as 0, or leave it out",
    "nvlinks": "write the number of links by the other card's position, such as {3: 12}",
    "gpus": f"write a list of up to {MAX_CARDS} cards, such as [{{model: Tesla T4}}]",
    "labels": "write a map, such as {zone: east}",
    "taints": "write a list, such as [{key: nvidia.com/gpu, effect: NoSchedule}]",
    "effect": "write NoSchedule, PreferNoSchedule or NoExecute",
}


class GpuSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(min_length=1, max_length=_LONGEST_MODEL)]
    memory_mib: Annotated[int, Meta(ge=1, le=_MAX_MIB)] | None = None
    reserved_mib: Annotated[int, Meta(ge=0)] | None = None
    mig: bool = False
    numa: Annotated[int, Meta(ge=0, le=1023)] | None = None
    nvlinks: dict[Annotated[int, Meta(ge=0)], Annotated[int, Meta(ge=0)]] | None = None

    def card(self, index: int, uuid: str, links: Links | None = None) -> Card:
        """As an agent would report it."""
        return Card(
            index=index,
            uuid=uuid,
            model=self.model,
            memory_mib=self.memory_mib,
            reserved_mib=self.reserved_mib,
            mig=self.mig,
            mig_profiles=mig_table(self.model) if self.mig else (),
            links=links,
        )


class TaintSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    key: str
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] = "NoSchedule"


class NodeSpec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    cpu: str = "64"
    memory: str = "256Gi"
    mode: Mode = "share"
    dra: bool = False
    """An `observe` node whose cards NVIDIA's DRA driver publishes, in place of a plugin."""
    labels: dict[str, str] = {}
    gpus: Annotated[tuple[GpuSpec, ...], Meta(max_length=MAX_CARDS)] = ()
    taints: tuple[TaintSpec, ...] = ()

    def __post_init__(self) -> None:
        if self.dra and self.mode != "observe":
            raise ValueError("a node with dra is not shared, so add mode: observe")

    @property
    def node_labels(self) -> dict[str, str]:
        """Its labels, with those that a kubelet adds and the one that picks the agent's mode."""
        usual = {"kubernetes.io/hostname": self.name, "kubernetes.io/os": "linux"}
        return usual | ({MODE_LABEL: self.mode} if self.gpus else {}) | self.labels


class _NodeFile(Struct, forbid_unknown_fields=True):
    nodes: list[NodeSpec]


def load_nodes(
    path: Path, size_needed: Callable[[str], str | None] = lambda model: "pods may ask by size"
) -> list[NodeSpec]:
    """The file's nodes, with every card's size filled in. Raises UsageError.

    `size_needed` says why the size of a model that is not known matters, if it does.
    """
    text = read_text(path, _MAX_BYTES)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    found = _from_csv(path, text) if is_table else _from_yaml(path, text)
    _check_count(path, len(found))
    nodes: dict[str, NodeSpec] = {}
    for where, node in found:
        if node.name in nodes:
            raise UsageError(f"{where}: the name {node.name} is used twice; rename one node")
        nodes[node.name] = _completed(where, node, size_needed)
    unsized = (gpu.model for _, node in found for gpu in node.gpus if gpu.memory_mib is None)
    if unknown := sorted(model for model in set(unsized) if not known_size(model)):
        say(path, f"the size of {', '.join(unknown[:5])} is not known, and nothing needs it")
    return list(nodes.values())


def _check_count(path: Path, count: int) -> None:
    if not 0 < count <= MAX_NODES:
        how_many = f"over {MAX_NODES}" if count else "0"
        raise UsageError(f"{path} has {how_many} nodes; list from 1 to {MAX_NODES}")


def _from_csv(path: Path, text: str) -> list[tuple[str, NodeSpec]]:
    found = []
    for row in islice(read_rows(path, text, _OPENB_COLUMNS, (_SIZE_COLUMN,)), MAX_NODES + 1):
        if (count := row.whole("gpu")) > MAX_CARDS:
            raise UsageError(f"{row.where}: gpu is {count}; a node has at most {MAX_CARDS} cards")
        node = NodeSpec(
            name=row.text("sn"),
            cpu=f"{row.whole('cpu_milli')}m",
            memory=f"{row.whole('memory_mib')}Mi",
            gpus=(_card(row),) * count if count else (),
        )
        found.append((row.where, node))
    return found


def _card(row: Row) -> GpuSpec:
    size = row.whole(_SIZE_COLUMN) if row.cells.get(_SIZE_COLUMN) else None
    if size is not None and not 1024 <= size <= _MAX_MIB:
        raise UsageError(f"{row.where}: {_SIZE_COLUMN} is {size}; write MiB, such as 24576")
    if len(model := row.text("model")) > _LONGEST_MODEL:
        raise UsageError(f"{row.where}: model is too long; use up to {_LONGEST_MODEL} characters")
    return GpuSpec(model=model, memory_mib=size)


class _TextLoader(yaml.CSafeLoader):
    """Leaves scalars as text, so that a node named `007` or a zone `no` stays what was typed."""

    yaml_implicit_resolvers = {  # noqa: RUF012 (PyYAML's own class attribute)
        "": [("tag:yaml.org,2002:null", re.compile(r"^$"))],
        "<": [("tag:yaml.org,2002:merge", re.compile(r"^<<$"))],
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                # YAML takes `{numa:0}` and `{3, 12}` for keys with no value, which count as unset.
                if value.value == "" and (":" in key.value or key.value.isdigit()):
                    problem = f"{key.value[:40]} needs a colon, a space and then its value"
                    raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
                if key.value in keys:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value[:40]} is given twice", key.start_mark
                    )
                keys.add(key.value)
        mapping = super().construct_mapping(node, deep)
        return {key: value for key, value in mapping.items() if value is not None}


def _from_yaml(path: Path, text: str) -> list[tuple[str, NodeSpec]]:
    with parsing(path):
        # Counted as the parser meets them, so that a huge file costs no more than a full one.
        met = (e for depth, e in events(text) if depth in (1, 2) and isinstance(e, _ENTRIES))
        # One of them is the list itself.
        if sum(1 for _ in islice(met, MAX_NODES + 2)) > MAX_NODES + 1:
            _check_count(path, MAX_NODES + 1)
        documents = [document for document in yaml.load_all(text, _TextLoader) if document]
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise UsageError(
            f"{path} must be one YAML document that starts with `nodes:`; "
            "an openb table must be named *.csv"
        )
    try:
        nodes = msgspec.convert(documents[0], _NodeFile, strict=False).nodes
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: {_explain(str(error))}") from error
    return [(f"{path}: nodes[{position}]", node) for position, node in enumerate(nodes)]


def _explain(error: str) -> str:
    problem, _, place = error.replace("`", "").replace(" key in $", " $").partition(" - at $.")
    if "unknown field" in problem:
        inner = GpuSpec if "gpus[" in place else TaintSpec if "taints[" in place else NodeSpec
        kind = inner if place else _NodeFile
        cure = f"use one of {', '.join(kind.__struct_fields__)}"
    elif "missing required field" in problem:
        cure = "add it"
    else:
        field = re.sub(r"\[(\.\.\.|\d+)\]$", "", place).rpartition(".")[2]
        cure = _CURES.get(field, "see the example in docs/local-stack.md")
    return f"{place or 'top level'}: {problem[0].lower()}{problem[1:200]}; {cure}"


def _completed(where: str, node: NodeSpec, size_needed: Callable[[str], str | None]) -> NodeSpec:
    if not _NODE_NAME.fullmatch(node.name):
        raise UsageError(
            f"{where}: name {node.name[:80]!r} cannot name a node; "
            "use up to 63 lower-case letters, digits, dashes and dots"
        )
    _check_quantity(where, "cpu", node.cpu, 0.001, "a number of cores, such as 64")
    _check_quantity(where, "memory", node.memory, 16 * MIB, "a size with its unit, such as 256Gi")
    taints = (("taints", taint.key, taint.value) for taint in node.taints)
    for field, key, value in (*(("labels", *pair) for pair in node.labels.items()), *taints):
        if not _LABEL_KEY.fullmatch(key) or not _LABEL_VALUE.fullmatch(value):
            raise UsageError(
                f"{where}: {field} has {key[:80]!r}: {value[:80]!r}, which Kubernetes refuses; "
                "use up to 63 letters, digits, dashes, dots and underscores"
            )
    gpus = tuple(
        _sized(f"{where}: gpus[{at}]", gpu, size_needed) for at, gpu in enumerate(node.gpus)
    )
    try:
        if any(gpu.nvlinks for gpu in gpus):
            links_of(gpus)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return msgspec.structs.replace(node, gpus=gpus)


def _check_quantity(where: str, field: str, text: str, least: float, cure: str) -> None:
    with contextlib.suppress(ValueError):
        if parse_quantity(text).value >= least:
            return
    raise UsageError(f"{where}: {field} is {text[:40]!r}; write {cure}")


def _sized(where: str, gpu: GpuSpec, size_needed: Callable[[str], str | None]) -> GpuSpec:
    memory, reserved = gpu.memory_mib, gpu.reserved_mib
    if memory is None:
        size = known_size(gpu.model)
        if not size and (why := "it has MIG on" if gpu.mig else size_needed(gpu.model)):
            near = difflib.get_close_matches(gpu.model, KNOWN_MODELS, n=1) or ["Tesla T4"]
            raise UsageError(
                f"{where}: the size of model {gpu.model!r} is not known, and {why}; give the card "
                f"a memory_mib (in a CSV, the column {_SIZE_COLUMN}), or name a known model such "
                f"as {near[0]!r}"
            )
        size = size or Model(_NOMINAL_MIB)
        memory, reserved = size.memory_mib, size.reserved_mib if reserved is None else reserved
    if (reserved or 0) >= memory:
        raise UsageError(f"{where}: reserved_mib is {reserved}; keep it below {memory}")
    return msgspec.structs.replace(gpu, memory_mib=memory, reserved_mib=reserved or 0)
