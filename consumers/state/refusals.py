"""Why a node cannot take a pod.

The phrases are fixed and hold no figures: kube-scheduler counts equal ones ("3 not enough free
GPU memory"), and a text that changes between attempts sends the pod into a hot retry loop.
"""

from collections.abc import Container
from enum import StrEnum


class Refusal(StrEnum):
    # About the service.
    LOADING = "gpubus is still loading the cluster state"
    BUS_OUTAGE = "gpubus has lost the bus for too long to trust its view"
    BIND_PENDING = "an earlier bind of this pod is not settled yet"
    PREEMPTING = "other pods are stopping to make room"
    # About the pod's turn.
    NO_POD_GROUP = "the gang's PodGroup does not exist"
    GANG_SIZE = "the gang's size is missing, ambiguous or too large"
    GANG_INCOMPLETE = "the gang lacks members"
    GANG_ROOM = "the gang waits until all of its members fit"
    QUEUED = "pods that are ahead in the queue are being placed"
    RESERVED = "room is held for a pod that is ahead in the queue"
    # About its team.
    QUOTA = "the namespace's GPU quota would be exceeded"
    NOTHING_TO_BORROW = "no unused GPU quota is left to borrow"
    # About the node.
    NO_AGENT = "no GPU agent has reported"
    AGENT_SILENT = "GPU agent is silent"
    AGENT_STOPPING = "GPU agent is restarting"
    NO_HANDOVER = "node cannot hand GPUs to containers"
    NOT_READY = "node is not ready"
    NO_GPUS = "node has no GPUs"
    NO_PLUGIN = "no device plugin offers nvidia.com/gpu"
    UNBOOKED_POD = "a GPU pod on the node has no booking"
    # About the node, from what the pod accepts and needs besides GPUs.
    UNSCHEDULABLE = "node is unschedulable"
    TAINT = "node has an untolerated taint"
    SELECTOR = "node does not match the pod's selector or affinity"
    DOMAIN = "node is outside the topology domain of the pod's gang"
    UNITS = "the kubelet counts aliyun.com/gpu-mem in plain units and has too few"
    NO_DRA = "node has no DRA driver for the pod's claims"
    CLAIMS_ONLY = "node gives out GPUs only by resource claim"
    VOLUME = "a volume of the pod cannot be used on the node"
    PORT = "a host port of the pod is taken"
    SPREAD = "the pod's topology spread rules the node out"
    AFFINITY = "no pod that its affinity requires is near"
    ANTI_AFFINITY = "anti-affinity keeps it from a pod that is near"
    CPU = "not enough CPU"
    HOST_MEMORY = "not enough memory"
    PODS = "node has as many pods as it allows"
    RESOURCE = "not enough storage, huge pages or other devices"
    # About its cards, from the furthest from a fit to the nearest.
    TOO_FEW = "node has too few GPUs"
    MODEL = "too few GPUs of the requested model"
    UUID = "too few GPUs with an allowed UUID"
    NO_PROFILE = "GPU does not offer the requested MIG profile"
    MIG = "GPU is in MIG mode (ask for nvidia.com/gpumem or a nvidia.com/mig- profile)"
    SIZE_UNKNOWN = "GPU does not report its memory size"
    TOO_SMALL = "GPU memory is smaller than the request"
    CORDONED = "GPU is cordoned"
    DRAIN_AHEAD = "GPU will be drained before the pod ends"
    UNHEALTHY = "GPU is unhealthy"
    NO_WHOLE_CARD = "not enough unused GPUs"
    MEMORY = "not enough free GPU memory"
    UNBOOKED_USE = "GPU memory is taken by unbooked use"
    EXCLUSIVE = "GPU is held exclusively"
    COMPUTE = "not enough free GPU compute"
    SLOTS = "no free share slot on the GPU"
    MIG_ROOM = "no room for the MIG instance"
    NUMA = "too few free GPUs share a NUMA node"
    TOGETHER = "the pod's containers do not fit on the GPUs together"
    TOO_COMPLEX = "too many ways to arrange the pod's containers"
    # About `observe` nodes.
    WHOLE_ONLY = "node gives out whole GPUs only"
    KUBELET_PICKS = "the kubelet could pick a GPU that the pod cannot use"


QUOTA_REFUSALS = (Refusal.QUOTA, Refusal.NOTHING_TO_BORROW)
NEIGHBOUR_REFUSALS = (Refusal.PORT, Refusal.SPREAD, Refusal.AFFINITY, Refusal.ANTI_AFFINITY)
BESIDE_CARDS = (
    *NEIGHBOUR_REFUSALS,
    Refusal.CPU,
    Refusal.HOST_MEMORY,
    Refusal.PODS,
    Refusal.RESOURCE,
)
"""Those that other pods cause, though not by taking cards."""
_NEAREST_FIRST = [
    *(Refusal.PREEMPTING, Refusal.RESERVED, Refusal.QUEUED, *QUOTA_REFUSALS),
    *reversed(list(Refusal)[list(Refusal).index(Refusal.CORDONED) : -2]),
]


def nearest(refusals: Container[str]) -> Refusal | None:
    """Of the nodes' reasons, the one that is nearest to a fit, if time could cure any."""
    return next((refusal for refusal in _NEAREST_FIRST if refusal in refusals), None)
