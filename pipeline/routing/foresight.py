"""The pods that a workload would make, as the webhook would meet them."""

import contextlib
from collections.abc import Iterator

from pipeline.kube.objects import Metadata
from pipeline.kube.templates import pod_of
from pipeline.pod_groups import PodGroupObject
from pipeline.routing.creators import OF_OPERATORS
from pipeline.routing.kin import Kin, read_owner, templates_of
from pipeline.routing.manifest import Json, checked, metadata_patch
from pipeline.routing.people import inherited

_VOLCANO = "scheduling.volcano.sh/v1beta1"


def foresee(workload: Json) -> Iterator[tuple[Json, Kin]]:
    """One pod of each template.

    For one of Kubernetes' own kinds that is misshapen, it raises as `pod_of` does.
    """
    kin = Kin([read_owner(workload)])
    if kin.ancestors[0].group not in OF_OPERATORS:
        yield inheriting(pod_of(workload), kin), kin
        return
    # Their definitions let much through, and such a workload is still to get its creator's note.
    with contextlib.suppress(KeyError, TypeError, AttributeError, ValueError):
        spec = workload["spec"]
        kin = kin._replace(group=_group(spec))
        for template in templates_of(workload) or _of_train_job(spec):
            pod = pod_of({"metadata": workload["metadata"], "spec": {"template": template}})
            if scheduler := spec.get("schedulerName"):
                pod["spec"].setdefault("schedulerName", scheduler)
            checked(pod)
            yield inheriting(pod, kin), kin


def inheriting(pod: Json, kin: Kin) -> Json:
    """Gives the pod what the webhook would copy from its owners."""
    metadata_patch(pod, **inherited(checked(pod).metadata, kin.ancestors))
    return pod


def _of_train_job(spec: Json) -> list[Json]:
    """Its template is its runtime's, but it says itself what the trainer asks for."""
    trainer = spec["trainer"]
    own = {"name": "node", "resources": trainer["resourcesPerNode"], "env": trainer.get("env")}
    return [{"spec": {"containers": [own]}}]


def _group(spec: Json) -> PodGroupObject:
    """What Volcano's Job and Kubeflow's jobs pass on to their PodGroup."""
    policy = (spec.get("runPolicy") or {}).get("schedulingPolicy") or {}
    fields = {
        "queue": spec.get("queue") or policy.get("queue"),
        "priorityClassName": policy.get("priorityClass"),
        "networkTopology": spec.get("networkTopology"),
        "subGroupPolicy": any(task.get("partitionPolicy") for task in spec.get("tasks") or ()),
    }
    return PodGroupObject(Metadata(), _VOLCANO, fields)
