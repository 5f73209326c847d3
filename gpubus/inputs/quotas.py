"""The quotas in a file of manifests."""

from pathlib import Path

import msgspec

from gpubus.inputs.workloads import load_objects
from pipeline.errors import UsageError
from pipeline.quotas import QUOTA_KINDS, QuotaKind, QuotaObject

_MOST = 10_000


def load_quotas(path: Path) -> list[tuple[QuotaKind, QuotaObject]]:
    """Objects that are no quotas, such as their Namespaces, are passed over. Raises UsageError."""
    found: dict[object, tuple[QuotaKind, QuotaObject]] = {}
    for where, manifest in load_objects(path):
        spec = manifest.get("spec")
        if not (isinstance(spec, dict) and spec.keys() & {"min", "max", "hard"}):
            continue
        kind = QuotaKind(str(manifest.get("apiVersion")), str(manifest.get("kind")))
        if kind not in QUOTA_KINDS:
            known = ", ".join(" ".join(each) for each in QUOTA_KINDS)
            raise UsageError(f"{where}: {' '.join(kind)[:100]} is not known; use one of {known}")
        try:
            item = msgspec.convert(manifest, QuotaObject)
        except msgspec.ValidationError as error:
            raise UsageError(f"{where}: {error}; give a file that kubectl apply takes") from error
        if (name := (kind, item.metadata.namespace, item.metadata.name)) in found:
            raise UsageError(f"{where}: {'/'.join(name[1:])[:100]} is there twice; delete one")
        found[name] = kind, item
        if len(found) > _MOST:
            raise UsageError(f"{path} has over {_MOST} quotas; trim it")
    if not found:
        raise UsageError(f"{path} has no quota; give ResourceQuotas or ElasticQuotas")
    return list(found.values())
