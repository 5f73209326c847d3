"""The names by which people know a pod's job, as `kind/name` with the kind in lower case."""

import re
from collections.abc import Callable, Iterable, Mapping

from pipeline.operators import JOBSET, KUBEFLOW, KUBEFLOW_KINDS, LWS

_BY_LABEL = {
    f"{JOBSET}/jobset-name": "jobset",
    f"{LWS}/name": "leaderworkerset",
    "ray.io/cluster": "raycluster",
    "volcano.sh/job-name": "vcjob",
    "sparkoperator.k8s.io/app-name": "sparkapplication",
}
_KUBEFLOW = {f"{kind.lower()}-controller": kind.lower() for kind in KUBEFLOW_KINDS}
_KUBEFLOW["mpi-operator"] = "mpijob"
_RAY_CLUSTER = "raycluster/{}(-raycluster)?-[a-z0-9]{{5}}"
_MAKES = {
    "cronjob": r"job/{}-\d{{8,}}",
    "trainjob": "jobset/{}",
    "rayjob": _RAY_CLUSTER,
    "rayservice": _RAY_CLUSTER,
}
"""Their pods do not name them, so they are known by how they name what they make."""


def deployment_of(owner: str, labels: Mapping[str, str]) -> str | None:
    """`owner` is such as `ReplicaSet/llm-7d9f`."""
    kind, _, name = owner.partition("/")
    revision = labels.get("pod-template-hash")
    if kind == "ReplicaSet" and revision and name.endswith(f"-{revision}"):
        return name.removesuffix(f"-{revision}")
    return None


def lineage(owner: str, labels: Mapping[str, str], gang: str | None) -> tuple[str, ...]:
    """All that a pod is a part of. `gang` is `namespace/name`."""
    kind, _, name = owner.partition("/")
    found = [
        (kind.lower(), name),
        ("deployment", deployment_of(owner, labels)),
        *((kind, labels.get(label)) for label, kind in _BY_LABEL.items()),
        (
            _KUBEFLOW.get(labels.get(f"{KUBEFLOW}/operator-name", "")),
            labels.get(f"{KUBEFLOW}/job-name"),
        ),
        ("gang", gang and gang.partition("/")[2]),
    ]
    return tuple(dict.fromkeys(f"{kind}/{name}"[:320] for kind, name in found if kind and name))


def named_by(words: str) -> Callable[[str, Iterable[str]], bool]:
    """A test of a pod's name and lineage. `words` is `kind/name`, or a name of any kind."""
    kind, _, name = words.rpartition("/")
    kind, name = kind.lower(), re.escape(name)
    patterns = [f"{re.escape(kind) or '[^/]+'}/{name}"]
    patterns += [made.format(name) for maker, made in _MAKES.items() if kind == maker]
    matches = re.compile("|".join(patterns)).fullmatch
    return lambda pod, jobs: any(map(matches, (f"pod/{pod}", *jobs)))
