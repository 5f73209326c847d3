"""The kinds that `gpubus why` takes, and the ways in which kubectl lets people spell them."""

import re

from gpubus.workloads.trainers import BATCH, TRAINERS, Trainer

OPERATORS: dict[str, Trainer] = {each.name: each for each in TRAINERS if each is not BATCH}
_RESOURCES = {
    "pod": "pods",
    "deployment": "deployments.apps",
    "job": "jobs.batch",
    "cronjob": "cronjobs.batch",
    "statefulset": "statefulsets.apps",
    "replicaset": "replicasets.apps",
    "daemonset": "daemonsets.apps",
    "gang": "gangs",
    **{name: trainer.resource for name, trainer in OPERATORS.items()},
}
_SHORT_NAMES = {
    "pod": ("po",),
    "deployment": ("deploy",),
    "cronjob": ("cj",),
    "statefulset": ("sts",),
    "replicaset": ("rs",),
    "daemonset": ("ds",),
    "gang": ("podgroup",),
    "leaderworkerset": ("lws",),
    "sparkapplication": ("sparkapp",),
    "vcjob": ("vj",),
}
KNOWN = ", ".join(_RESOURCES)


def kind_named(word: str) -> str | None:
    """Such as `lws`, `JobSets`, `job.batch` or `rayjobs.v1.ray.io`. A group may be cut short."""
    name, _, given = word.lower().partition(".")
    given = re.sub(r"^v\d\w*(\.|$)", "", given)
    for kind, resource in _RESOURCES.items():
        plural, _, group = resource.partition(".")
        names = (kind, plural.removesuffix("s"), *_SHORT_NAMES.get(kind, ()))
        if (name in names or name.removesuffix("s") in names) and group.startswith(given):
            return kind
    return None
