"""Why an operator's object, such as a JobSet or a Ray cluster, lacks pods."""

from collections.abc import Mapping, Sequence

from gpubus.client.scope import Scope
from gpubus.workloads.family import Family, Role, copies, groups_of, role_of, roles_of
from gpubus.workloads.kinds import OPERATORS, kind_named
from gpubus.workloads.reading import Reader
from gpubus.workloads.trainers import ENDED, SUSPENDED, Workload, dig, true_conditions
from gpubus.workloads.why import (
    Ask,
    WorkloadAnswer,
    denial_of,
    last_refusal,
    of_pods,
    only_home,
    refusal_remedy,
)
from pipeline.kube.client import KubeClient
from pipeline.kube.objects import Pod
from pipeline.pod_groups import PodGroup
from pipeline.retries import KUEUE_LABEL

_POD_GROUPS = "podgroups.scheduling.volcano.sh"


async def find_workload(
    reader: Reader, kind: str, name: str, *, if_allowed: bool
) -> Workload | None:
    found = await reader.list(OPERATORS[kind].resource, Workload, name=name, if_allowed=if_allowed)
    only_home(kind, name, {each.metadata.namespace for each in found})
    return found[0] if found else None


async def explain_operated(
    client: KubeClient, kind: str, job: Workload, ask: Ask
) -> WorkloadAnswer:
    trainer, meta = OPERATORS[kind], job.metadata
    reader = Reader(client, Scope(meta.namespace))
    owners = [each for part in trainer.parts for each in await reader.list(part, Workload)]
    family = Family(owners, await reader.list("pods", Pod))
    maker, pods = family.maker(job), family.pods(job)
    roles, key = roles_of(maker, pods), f"{meta.namespace}/{meta.name}"
    missing = {
        name: lacking
        for name, role in roles.items()
        if (lacking := role.pods.count * copies(maker) - role.done - role.live) > 0
    }
    live = sum(not (pod.finished or pod.metadata.deletion_timestamp) for pod in pods)
    answer = await of_pods(kind, key, live + sum(missing.values()), pods, ask, one_owner=True)
    status = trainer.status(job, None)
    if status in ENDED:
        message = dig(true_conditions(job), "Failed", "message") or dig(job.status, "message")
        answer.state, answer.cause = "ended", str(message or "").removesuffix(".") or None
        answer.summary = f"The {kind} {key} has ended ({status.lower()})."
    elif status == SUSPENDED or job.suspended:
        _suspended(answer, job)
    elif missing or not (roles or pods):
        answer.state = "creating" if answer.state == "placed" else answer.state
        if not await _rejected(client, answer, family.parts(job), pods, roles, missing):
            await _uncreated(reader, answer, kind, maker, pods, roles, missing)
    _add_notes(answer, job, maker, pods, roles)
    return answer


def _suspended(answer: WorkloadAnswer, job: Workload) -> None:
    meta, answer.state = job.metadata, "suspended"
    if queue := meta.labels.get(KUEUE_LABEL):
        answer.cause = f"it is suspended until Kueue admits it from the queue {queue}"
        answer.remedy = f"see why not with `kubectl describe workloads -n {meta.namespace}`"
    else:
        field = "runPolicy.suspend" if dig(job.spec, "runPolicy", "suspend") else "suspend"
        answer.cause = "it is suspended, so it creates no pods"
        answer.remedy = f"have its queue admit it, or set spec.{field} to false"


async def _rejected(
    client: KubeClient,
    answer: WorkloadAnswer,
    parts: Sequence[Workload],
    pods: Sequence[Pod],
    roles: Mapping[str, Role],
    missing: Mapping[str, int],
) -> bool:
    """Says whether it is. A template of which there is a pod has passed the webhook."""
    meta = parts[0].metadata
    for name in (name for name in missing if not roles[name].live):
        metadata = {"name": meta.name, "namespace": meta.namespace}
        workload = {"metadata": metadata, "spec": {"template": roles[name].pods.template}}
        if denial := await denial_of(client, workload):
            answer.state, answer.cause = "rejected", f"gpubus rejects its {name} pods: {denial}"
            answer.remedy = "correct that in their template, and create it again"
            return True
    uids = {part.metadata.uid for part in parts}
    if refusal := await last_refusal(client, meta.namespace, uids, pods):
        answer.state, answer.cause = "rejected", f"its pods cannot be created: {refusal}"
        answer.remedy = refusal_remedy(refusal, meta.namespace)
    return bool(refusal)


async def _uncreated(
    reader: Reader,
    answer: WorkloadAnswer,
    kind: str,
    maker: Workload,
    pods: Sequence[Pod],
    roles: Mapping[str, Role],
    missing: Mapping[str, int],
) -> None:
    """Nobody has refused its pods, so its operator has yet to make them."""
    meta = maker.metadata
    waits = (_waits_for(maker, roles[name], roles, pods) for name in missing)
    if pods and (cause := next(filter(None, waits), None)):
        answer.cause = cause
    elif not pods and await _not_enqueued(reader, maker):
        answer.cause = "its operator makes no pods until its Volcano PodGroup is Inqueue"
        answer.remedy = "ask an administrator to set gangs.enqueueVolcanoGroups in gpubus's chart"
    elif cluster := dig(maker.spec, "clusterSelector", "ray.io/cluster"):
        answer.cause = f"it has no pods of its own, and runs on raycluster/{cluster}"
    elif not (pods or maker.status):
        answer.cause = "its operator has not acted on it"
        answer.remedy = "check that the operator runs, and that it watches this namespace"
    else:
        name = answer.workload.rpartition("/")[2]
        answer.cause = "its operator has yet to make " + (
            f"its {' and '.join(missing)} pods" if missing else "its pods"
        )
        answer.remedy = f"if that lasts, run `kubectl describe {kind} {name} -n {meta.namespace}`"


def _waits_for(
    maker: Workload, role: Role, roles: Mapping[str, Role], pods: Sequence[Pod]
) -> str | None:
    """What has to happen before the operator makes the rest of this set."""
    name, live = role.pods.name, [pod for pod in pods if not pod.finished]
    unbound = {role_of(pod) for pod in live if not pod.spec.node_name}
    unready = {role_of(pod) for pod in live if not pod.ready}
    # Without LeaderReady, a LeaderWorkerSet waits only to see where its leader goes.
    to_be_placed = dig(maker.spec, "startupPolicy") == "LeaderCreated"
    for other, state in role.pods.after.items():
        before = roles.get(other)
        if before is None or before.done >= before.pods.count:
            continue
        if to_be_placed:
            late, word = other in unbound, "placed"
        else:
            late, word = state == "Complete" or other in unready, state.lower()
        if late:
            return f"its {name} pods are made only once its {other} pods are {word}"
    if role.pods.exclusive and not role.pods.after and name in unbound:
        return f"with exclusive-topology, more {name} pods are made only once the first is placed"
    return None


async def _not_enqueued(reader: Reader, maker: Workload) -> bool:
    return any(
        owner.uid == maker.metadata.uid and group.status.phase in ("", "Pending")
        for group in await reader.list(_POD_GROUPS, PodGroup, if_allowed=True)
        for owner in group.metadata.owner_references or ()
    )


def _add_notes(
    answer: WorkloadAnswer,
    job: Workload,
    maker: Workload,
    pods: Sequence[Pod],
    roles: Mapping[str, Role],
) -> None:
    bound = [
        p for p in pods if p.spec.node_name and not (p.finished or p.metadata.deletion_timestamp)
    ]
    if (groups := copies(maker)) > 1:
        size = sum(role.pods.count for role in roles.values())
        whole = sum(len(group) >= size for group in groups_of(bound))
        answer.notes.append(f"Of its {groups} groups of {size} pod(s), {whole} placed whole.")
    for owner in job.metadata.owner_references:
        if kind := kind_named(owner.kind):
            answer.notes.append(f"It belongs to {kind}/{owner.name}, so make any change there.")
