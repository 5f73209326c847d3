"""A gang's members that wait for another scheduler than ours."""

from collections.abc import Iterator

from consumers.state.view import View
from pipeline.kube.objects import Pod
from pipeline.routing.kin import PLAIN_SCHEDULERS, group_named


def gang_is_ours(view: View, pod: Pod) -> bool:
    """Whether the gang that a new pod names has a GPU member that is ours."""
    gang = f"{pod.metadata.namespace}/{group_named(pod.metadata, {})[1]}"
    return _has_ours(view, gang)


def strays(view: View, uid: str) -> Iterator[str]:
    """If the pod's gang is ours, the names of its members that are neither bound nor ours."""
    gang = view.gangs.name_of(uid)
    if gang and _has_ours(view, gang):
        for each in view.gangs.members[gang]:
            pod = view.pods.get(each) or view.heads.get(each)
            if pod and not (pod.ours or pod.node or pod.gated or pod.terminating):
                yield pod.key


def split_sentence(member: Pod) -> str | None:
    """A scheduler that has tried a pod leaves a condition on it."""
    if (name := member.spec.scheduler_name) in PLAIN_SCHEDULERS:
        return None
    tried = any(each.type == "PodScheduled" for each in member.status.conditions)
    silent = (
        f" No scheduler has tried it, so perhaps nothing serves the name {name}; "
        "the chart's gangs.schedulerAliases makes gpubus serve it."
    )
    return (
        f"The gang is split between two schedulers, which may each wait for the other: its GPU "
        f"members are gpubus's, but {member.key} names {name}. Create that pod again with "
        f"schedulerName: gpubus.{'' if tried else silent}"
    )


def _has_ours(view: View, gang: str) -> bool:
    members = map(view.pods.get, view.gangs.members.get(gang, ()))
    return any(pod and pod.ours and not pod.terminating for pod in members)
