"""What a container is given: its cards, its limits, and a record of both."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agents.admission import Booking
from agents.mps import DEV_SHM, Mps
from agents.plugin.wire import wire
from pipeline.events import Card, encode
from pipeline.kube.objects import Pod
from pipeline.manifests import GPUSHARE_MEMORY, GpushareUnit, gpu_resources
from pipeline.request import Ask, container_spans

STAMP = "GPUBUS_CONTAINER"
"""The variable that names the pod and container that the answer was made for."""
SHARES = "GPUBUS_SHARES"
"""The variable that lists the shares. Both are kept, with the ticket or by the kubelet."""
POD_MEMORY = "GPUBUS_POD_MEMORY"
"""In a pod with several GPU containers, the most MiB that they have together of each card."""
MIG_DEVICES = "GPUBUS_MIG_DEVICES"
"""If the shares are MIG instances, the UUID of each one's device."""
OWN_SHM = "GPUBUS_OWN_SHM"
"""Set if the container mounts something over the /dev/shm that MPS needs."""


@dataclass(frozen=True, kw_only=True)
class AnswerSettings:
    gpushare_unit: GpushareUnit = "GiB"
    """The unit to assume where a pod's booking does not show it."""
    cdi_kind: str | None = None
    mps: Mps | None = None


def stamp(pod_uid: str, container: str) -> str:
    return f"{pod_uid}/{container}"


def build_answer(
    pod: Pod,
    container: str,
    booking: Booking,
    uuids: Sequence[str],
    cards: Mapping[str, Card],
    settings: AnswerSettings,
    driver: str | None,
) -> Any:
    """`uuids` names the device of each of the container's shares."""
    ask = next(ask for ask in booking.request.asks if ask.container == container)
    shares = booking.assignment.containers[container]
    answer = wire.Answer()
    env = {
        STAMP: stamp(pod.metadata.uid, container),
        SHARES: encode(shares).decode(),
        # CUDA images say `all`, which must not stand beside CDI names.
        "NVIDIA_VISIBLE_DEVICES": "void" if settings.cdi_kind else ",".join(uuids),
    }
    if len(booking.assignment.containers) > 1:
        peaks = {uuid: load.memory_mib for uuid, load in booking.loads.items()}
        env[POD_MEMORY] = encode(peaks).decode()
    if settings.cdi_kind:
        for uuid in uuids:
            answer.cdi_devices.add(name=f"{settings.cdi_kind}={uuid}")
    if shares[0].mig:  # The hardware keeps it to its size.
        env[MIG_DEVICES] = ",".join(uuids)
    elif settings.mps and not ask.whole:
        env |= settings.mps.client_variables(shares)
        mounts = settings.mps.client_mounts(driver)
        if DEV_SHM in mounts and _mounts_dev_shm(pod, container):
            env[OWN_SHM] = "1"
        for inside, outside in mounts.items():
            answer.mounts.add(container_path=inside, host_path=outside)
    env |= _gpushare_variables(pod, ask, booking, cards)
    for key, value in env.items():
        answer.envs.add(key=key, value=value)
    return answer


def _mounts_dev_shm(pod: Pod, container: str) -> bool:
    own = next(each for each, _ in container_spans(pod) if each.name == container)
    return any(posixpath.normpath(mount.mount_path) == DEV_SHM for mount in own.volume_mounts)


def _gpushare_variables(
    pod: Pod, ask: Ask, booking: Booking, cards: Mapping[str, Card]
) -> dict[str, str]:
    shares = booking.assignment.containers[ask.container]
    names = {c.name for c, _ in container_spans(pod) if GPUSHARE_MEMORY in gpu_resources(c)}
    if ask.container not in names or ask.memory_mib is None:
        return {}
    beside = [
        other.memory_mib or 0
        for other in booking.request.asks
        if other.container in names and ask.span.last in other.span.stages
    ]
    # Programs divide one variable by another, so MiB will do for a size that is no whole GiB.
    instances = [share.memory_mib for share in shares if share.mig]
    mib = (
        1024 if booking.unit == "GiB" and not any(size % 1024 for size in beside + instances) else 1
    )
    own = [cards[share.uuid] for share in shares]
    return {
        "ALIYUN_COM_GPU_MEM_IDX": ",".join(str(card.index) for card in own),
        "ALIYUN_COM_GPU_MEM_DEV": str(
            max(instances or [card.memory_mib or 0 for card in own]) // mib
        ),
        "ALIYUN_COM_GPU_MEM_POD": str(sum(beside) // mib),
        "ALIYUN_COM_GPU_MEM_CONTAINER": str(ask.memory_mib // mib),
    }
