"""The one quota type, read from HAMi's, nos's and scheduler-plugins' objects.

`pipeline.teams` reads trees into the same type. docs/quota.md is the user's side of this file.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from pipeline.kube.objects import Named
from pipeline.manifests import (
    ARENA_CORES,
    GPU_PREFIXES,
    GPUSHARE_MEMORY,
    HAMI_CORES,
    HAMI_MEMORY,
    GpushareUnit,
    mig_profile,
    usual_name,
)
from pipeline.quantity import MIB, parse_quantity
from pipeline.request import GPU_RESOURCE

MEMORY, CORES, DEVICES = "memory_mib", "cores", "devices"
CARDS, CARD = "cards", 1000
"""Cards of any model, counted in thousandths."""
ANY_MODEL = "*"
Amounts = Mapping[str, int]
"""By unit: one of the four above, a MIG profile's name, or the cards of some models."""

_NOS_MEMORY = "nos.nebuly.com/gpu-memory"
_MOST = 2**50
_FEWEST_BYTES = 10**8


def memory_unit(mib: int) -> tuple[str, int]:
    """The unit in which people read this much, and its size. Shares are written in MiB."""
    large = mib >= 100_000 or (mib >= 16 * 1024 and mib % 1024 == 0)
    return ("GiB", 1024) if large else ("MiB", 1)


def in_unit(amount: int, size: int) -> str:
    return f"{amount / size:.2f}".rstrip("0").removesuffix(".")


class QuotaKind(NamedTuple):
    api_version: str
    kind: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def plural(self) -> str:
        return f"{self.kind.lower()}s"

    @property
    def resource(self) -> str:
        """As kubectl takes it."""
        return f"{self.plural}.{self.group}".rstrip(".")

    @property
    def namespaced(self) -> bool:
        return self not in TREE_KINDS and self != NAMESPACE

    def key(self, namespace: str, name: str) -> str:
        return f"{namespace}/{name}" if self.namespaced else name

    def path(self, namespace: str = "") -> str:
        within = f"/namespaces/{namespace}" if namespace and self.namespaced else ""
        return f"/{'apis' if self.group else 'api'}/{self.api_version}{within}/{self.plural}"


RESOURCE_QUOTA = QuotaKind("v1", "ResourceQuota")
NOS_QUOTA = QuotaKind("nos.nebuly.com/v1alpha1", "ElasticQuota")
NOS_COMPOSITE = QuotaKind("nos.nebuly.com/v1alpha1", "CompositeElasticQuota")
PLUGINS_QUOTA = QuotaKind("scheduling.x-k8s.io/v1alpha1", "ElasticQuota")
TEAM = QuotaKind("gpubus.io/v1alpha1", "Team")
KAI_QUEUE = QuotaKind("scheduling.run.ai/v2", "Queue")
ELASTIC_KINDS = (NOS_QUOTA, NOS_COMPOSITE, PLUGINS_QUOTA)
TREE_KINDS = (TEAM, KAI_QUEUE)
QUOTA_KINDS = (RESOURCE_QUOTA, *ELASTIC_KINDS, *TREE_KINDS)
NAMESPACE = QuotaKind("v1", "Namespace")
"""One that is in no team is a team of its own."""


class QuotaObject(Named):
    """Any of the kinds. It decodes whatever it holds, as one bad object must not stop a list."""

    api_version: str = ""
    kind: str = ""
    spec: Any = None
    status: Any = None

    @property
    def used(self) -> Mapping[str, Any]:
        used = self.status.get("used") if isinstance(self.status, dict) else None
        return used if isinstance(used, dict) else {}


class Key(NamedTuple):
    """What a key of a quota counts."""

    unit: str
    scale: int = 1
    """How many of the unit a plain 1 stands for."""
    sized: bool = False
    """Its value was written as a size, such as `16Gi`."""

    def write(self, amount: int) -> str:
        """An amount in the terms of the limit, so that the two can be compared."""
        return f"{amount}Mi" if self.sized and amount else str(-(-amount // self.scale))


class Window(NamedTuple):
    """A span in which these amounts replace the guarantee's. Times are in seconds since 1970."""

    since: float
    until: float
    min: Amounts


class Quota(Struct, frozen=True, kw_only=True):
    kind: QuotaKind
    namespace: str
    name: str
    uid: str = ""
    created: str = ""
    namespaces: tuple[str, ...]
    """Those whose pods it counts."""
    min: Amounts = {}
    """In a tree the keys name models, as they were written, and the amounts are in `CARD`s."""
    max: Amounts = {}
    keys: Mapping[str, Key] = {}
    """Those that are enforced, as they were written."""
    problems: tuple[str, ...] = ()
    """What cannot be read or is not enforced, for its owner."""
    parent: str = ""
    weight: int = CARD
    """Its part of the surplus, in thousandths."""
    rank: int = 100
    """Siblings of a higher rank take all the surplus that they want first."""
    reclaim_after_s: float | None = None
    """Younger jobs are no victims of other teams. None leaves it to the parent."""
    preempt_after_s: float | None = None
    """The same for a higher priority."""
    windows: tuple[Window, ...] = ()

    @property
    def key(self) -> str:
        return self.kind.key(self.namespace, self.name)

    @property
    def elastic(self) -> bool:
        return self.kind in ELASTIC_KINDS

    @property
    def in_tree(self) -> bool:
        return self.kind in TREE_KINDS


def read_quota(kind: QuotaKind, item: QuotaObject, unit: GpushareUnit) -> Quota | None:
    """None for a ResourceQuota that says nothing of GPUs."""
    spec, where = item.spec if isinstance(item.spec, dict) else {}, item.metadata
    reading, namespaces = _Reading(unit), [where.namespace]
    if kind == RESOURCE_QUOTA:
        least, most = dict[str, int](), reading.hard(spec)
        if not (most or reading.problems):
            return None
    else:
        least, most = reading.elastic(spec)
    if kind == NOS_COMPOSITE:
        listed = spec.get("namespaces")
        namespaces = [n for n in listed if isinstance(n, str)] if isinstance(listed, list) else []
        if not namespaces:
            reading.problems.append("it limits nobody; list namespaces in spec.namespaces")
    return Quota(
        kind=kind,
        namespace=where.namespace,
        name=where.name,
        uid=where.uid,
        created=where.creation_timestamp or "",
        namespaces=tuple(sorted(set(namespaces))),
        min=least,
        max=most,
        keys=reading.keys,
        problems=tuple(dict.fromkeys(reading.problems)),
    )


def key_of(resource: str, unit: GpushareUnit = "GiB") -> Key | None:
    name = usual_name(resource)
    if profile := mig_profile(name):
        return Key(profile)
    return {
        _NOS_MEMORY: Key(MEMORY, 1024),
        HAMI_MEMORY: Key(MEMORY),
        GPUSHARE_MEMORY: Key(MEMORY, 1024 if unit == "GiB" else 1),
        HAMI_CORES: Key(CORES),
        ARENA_CORES: Key(CORES),
        GPU_RESOURCE: Key(DEVICES),
    }.get(name)


def _about_gpus(resource: str) -> bool:
    return resource.startswith((*GPU_PREFIXES, "nos.nebuly.com/"))


class _Reading:
    def __init__(self, unit: GpushareUnit) -> None:
        self._unit: GpushareUnit = unit
        self.keys: dict[str, Key] = {}
        self.problems: list[str] = []

    def hard(self, spec: Mapping[str, Any]) -> dict[str, int]:
        found: dict[str, int] = {}
        cure = f"write limits.{HAMI_MEMORY} or limits.{HAMI_CORES}"
        for written, text in self._section(spec, "hard").items():
            resource = written.removeprefix("limits.").removeprefix("requests.")
            if not _about_gpus(resource):
                continue
            key = key_of(resource, self._unit)
            if written.startswith("requests."):
                self.problems.append(
                    f"{written} is left to Kubernetes, which counts only pods that name this "
                    f"resource, and as they write it; to count what is booked, {cure}"
                )
            elif written == resource or key is None or key.unit == DEVICES:
                self.problems.append(f"neither Kubernetes nor gpubus enforces {written}; {cure}")
            elif spec.get("scopes") or spec.get("scopeSelector"):
                self.problems.append(
                    f"{written} is not enforced, as gpubus reads no scopes; move it to a "
                    "ResourceQuota that has none"
                )
            else:
                self._add(found, written, key, text)
        return found

    def elastic(self, spec: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, int]]:
        found: dict[str, dict[str, int]] = {"min": {}, "max": {}}
        others = set()
        for section, amounts in found.items():
            for written, text in self._section(spec, section).items():
                if key := key_of(written, self._unit):
                    self._add(amounts, written, key, text)
                else:
                    others.add(written[:100])
        if others or not self.keys:
            self.problems.append(
                f"gpubus does not enforce {', '.join(sorted(others)[:8]) or 'an empty quota'}; "
                f"it counts {_NOS_MEMORY}, {HAMI_MEMORY}, {HAMI_CORES}, {GPU_RESOURCE} and MIG "
                "profiles, so limit anything else with a ResourceQuota"
            )
        least, most = found.values()
        for unit in sorted(least.keys() & most.keys()):
            if least[unit] > most[unit]:
                least[unit] = most[unit]
                self.problems.append(f"its min of {unit} is cut to its max; raise the max")
        return least, most

    def _section(self, spec: Mapping[str, Any], name: str) -> Mapping[str, Any]:
        section = spec.get(name) or {}
        if isinstance(section, dict):
            return section
        self.problems.append(f"spec.{name} is not enforced; write it as resource: amount")
        return {}

    def _add(self, amounts: dict[str, int], written: str, key: Key, text: Any) -> None:
        try:
            amount, key = _amount(key, text)
        except ValueError as error:
            amount = 0
            self.problems.append(f"{written} counts as 0, since {error}")
        if amounts.get(key.unit, amount) != amount:
            self.problems.append(f"{written} and another key differ, and the lower holds; keep one")
        amounts[key.unit] = min(amount, amounts.get(key.unit, amount))
        self.keys[written] = key


def _amount(key: Key, text: Any) -> tuple[int, Key]:
    try:
        value, suffix = parse_quantity(str(text).strip())
    except ValueError as error:
        raise ValueError(f"{error}; write a whole number") from None
    if value < 0:
        raise ValueError("it is negative; write a whole number")
    if key.unit == MEMORY and suffix == "Ki":
        raise ValueError("Ki is ambiguous; write a plain number, or a size such as 16Gi")
    # As in a request. The API server rewrites 5000 as 5k, and 1.5 as 1500m.
    # It also rewrites 2000000 as 2M, which as bytes would be a quota for nothing.
    counted = suffix in ("", "k", "m") or (suffix == "M" and value < _FEWEST_BYTES)
    if key.unit == MEMORY and not counted:
        return min(int(value / MIB), _MOST), key._replace(sized=True)
    return min(int(value * key.scale), _MOST), key
