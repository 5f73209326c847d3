"""Makes the items of `/v1/nodes` and `/v1/pods` from the view."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from consumers.api.items import DriftItem, GpuItem, NodeItem, PlannedDrainItem, PodGpu, PodItem
from consumers.explain.sight import Sight
from consumers.state.ledger import Charge
from consumers.state.nodes import CardState, NodeState
from consumers.state.overuse import protection, readings
from consumers.state.pods import IN_QUEUE, GpuPod, scheduler_says
from consumers.state.view import View
from pipeline.assignment import Load
from pipeline.cordon import PlannedDrain
from pipeline.events import CardUsage
from pipeline.request import ALL

_STANDARD_LABELS = (
    "kubernetes.io/",
    "node.kubernetes.io/",
    "topology.kubernetes.io/",
    "nvidia.com/",
)
"""A node's other labels often name the team that it is kept for."""


def node_item(view: View, node: NodeState) -> NodeItem:
    measured, (level, note) = readings(view, node), protection(view, node)
    kube = view.kube_node(node.name)
    traits = kube.traits if kube else None
    _, plans = view.planned_drains.get(node.name, ("", {}))
    teams = {c.pod: view.quotas.team(c.payer).quota.key for c in view.ledger.on(node.name)}
    return NodeItem(
        name=node.name,
        alive=node.alive,
        mode=node.mode,
        refusal=node.refusal,
        unplaced_cards=node.unplaced,
        gpus=[
            _gpu_item(view, card, measured.get(card.card.uuid), plans.get(card.card.uuid), teams)
            for card in node.cards
        ],
        labels=traits.metadata.labels or {} if traits else {},
        unschedulable=traits is not None and traits.spec.unschedulable,
        protection=level and level.value,
        protection_note=note,
    )


def _gpu_item(
    view: View,
    state: CardState,
    usage: CardUsage | None,
    plan: PlannedDrain | None,
    teams: Mapping[str, str],
) -> GpuItem:
    card = state.card
    return GpuItem(
        index=card.index,
        uuid=card.uuid,
        model=card.model,
        healthy=card.fault is None,
        fault=card.fault,
        fault_id=card.fault_id,
        cordon=state.cordon,
        mig=card.mig,
        mig_desired=sorted(state.booked_instances),
        mig_observed=card.mig_instances,
        usable_mib=state.usable_mib,
        booked_mib=state.booked_mib,
        booked_cores=state.booked_cores,
        held_mib=state.held.memory_mib,
        free_mib=state.free_mib,
        measured_mib=usage.memory_used_mib if usage else None,
        utilization_percent=usage.utilization_percent if usage else None,
        pods=state.pods,
        teams=tuple(teams.get(pod) or pod.partition("/")[0] for pod in state.pods),
        links=card.links,
        planned_drain=_planned_drain(plan) if plan else None,
        drift=[
            DriftItem(
                kind=drift.kind,
                pod=view.pod_key(drift.pod_uid),
                measured_mib=drift.measured_mib,
                booked_mib=drift.booked_mib,
            )
            for drift in state.drift
        ],
    )


def narrowed_node(node: NodeItem, sight: Sight) -> NodeItem:
    """A tenant sees what is booked of every card, but not by whom, nor how busy others keep it."""
    if sight.everything:
        return node
    labels = {key: value for key, value in node.labels.items() if key.startswith(_STANDARD_LABELS)}
    return replace(node, labels=labels, gpus=[_narrowed_gpu(gpu, sight) for gpu in node.gpus])


def _narrowed_gpu(gpu: GpuItem, sight: Sight) -> GpuItem:
    drift = [each for each in gpu.drift if each.pod is None or sight.sees(each.pod)]
    if all(map(sight.sees, gpu.pods)) and drift == gpu.drift:
        return gpu
    both = zip(gpu.pods, gpu.teams, strict=True)
    named = sorted((sight.pod(pod), sight.name(team, pod)) for pod, team in both)
    pods, teams = (tuple(each[place] for each in named) for place in (0, 1))
    return replace(
        gpu, pods=pods, teams=teams, drift=drift, measured_mib=None, utilization_percent=None
    )


def _planned_drain(plan: PlannedDrain) -> PlannedDrainItem:
    at = datetime.fromtimestamp(plan.at_s, UTC)
    return PlannedDrainItem(at=at, reason=plan.reason, force=plan.force)


def pod_item(view: View, pod: GpuPod) -> PodItem:
    charge = view.ledger.get(pod.uid)
    if charge is not None and charge.stage.tentative:
        charge = None
    state = charge.stage.value if charge else "waiting" if pod.waiting else "new"
    reason = pod.problem or scheduler_says(pod)
    if pod.told and not (reason or pod.refusals):  # Only the leader has the refusals.
        reason = (pod.message or "").removeprefix(IN_QUEUE)
    return PodItem(
        namespace=pod.namespace,
        name=pod.name,
        uid=pod.uid,
        state=state,
        node=charge.node if charge else None,
        containers=charge.assignment.containers if charge and charge.assignment else {},
        whole_cards=charge.whole_cards if charge else 0,
        reason=None if charge else reason or None,
        refusals={} if charge else dict(pod.refusals or {}),
        gpus=_pod_gpus(view, pod, charge) if charge else [],
        labels=pod.labels or {},
        owner=pod.owner_name or None,
        created=pod.created or None,
        gang=pod.gang.gang.partition("/")[2] if pod.gang else None,
    )


def _pod_gpus(view: View, pod: GpuPod, charge: Charge) -> list[PodGpu]:
    node = view.node(charge.node)
    cards = list(readings(view, node).values()) if pod.started else []
    gpus = []
    for state in node.cards:
        load = charge.loads.get(state.card.uuid)
        if charge.whole_cards and charge.pod in state.pods:  # The kubelet's choice.
            load = Load(state.usable_mib, ALL)
        elif not load and state.drift and any(each.pod_uid == pod.uid for each in state.drift):
            load = Load()
        if load:
            gpus.append(_pod_gpu(pod.uid, state.card.index, state.card.uuid, load, cards))
    if charge.assignment and len(gpus) < len(charge.loads):  # Cards that no agent reports.
        missing = {share.uuid: share.index for share in charge.assignment.shares()}
        for uuid in sorted(missing.keys() - {gpu.uuid for gpu in gpus}):
            gpus.append(_pod_gpu(pod.uid, missing[uuid], uuid, charge.loads[uuid], ()))
    return gpus


def _pod_gpu(uid: str, index: int, uuid: str, load: Load, cards: Sequence[CardUsage]) -> PodGpu:
    used = utilization = None
    for usage in cards:
        if usage.uuid == uuid and usage.pods is not None:
            # The card says whose memory is whose, so a pod that it leaves out has no process there.
            used = utilization = 0
            for own in usage.pods:
                if own.uid == uid:
                    used, utilization = own.memory_mib, own.utilization_percent
            if utilization is None and usage.utilization_percent == 0:
                utilization = 0  # An idle process has no sample, but on an idle card all are idle.
    return PodGpu(
        index=index,
        uuid=uuid,
        booked_mib=load.memory_mib,
        booked_cores=load.cores,
        mig=tuple(sorted(load.instances)),
        used_mib=used,
        utilization_percent=utilization,
    )
