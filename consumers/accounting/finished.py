"""Pods that have ended but are still listed, and when they ended."""

from collections.abc import AsyncGenerator

from msgspec import field

from pipeline.kube.client import KubeClient
from pipeline.kube.objects import KubeStruct, Metadata, Pod
from pipeline.kube.stamps import seconds
from pipeline.kube.statuses import FullPodStatus
from pipeline.kube.watch import pages
from pipeline.slices import sliced

_FINISHED = "status.phase!=Pending,status.phase!=Running,status.phase!=Unknown,spec.nodeName!="


class _Writer(KubeStruct):
    subresource: str = ""
    time: str | None = None


class _Metadata(Metadata):
    managed_fields: tuple[_Writer, ...] = ()


class FinishedPod(Pod):
    metadata: _Metadata
    status: FullPodStatus = field(default_factory=FullPodStatus)

    @property
    def ended_at(self) -> float:
        """The middle of the second in which it ended, since 1970.

        The API server stamps the last write of the status, which may be long after the end. The
        kubelet stamps each container's end, by a clock that may be wrong. The earlier counts.
        """
        writes = (
            each.time for each in self.metadata.managed_fields if each.subresource == "status"
        )
        stamps = [at for at in (_latest(*writes), self._containers_ended_at()) if at]
        changes = (each.last_transition_time for each in self.status.conditions)
        return min(stamps, default=_latest(self.metadata.creation_timestamp, *changes)) + 0.5

    def _containers_ended_at(self) -> float:
        """When the last container ended, or 0 unless the kubelet has seen them all end."""
        status = self.status
        apps = [each.state.terminated for each in status.container_statuses]
        if not (apps and all(each and each.finished_at for each in apps)):
            return 0
        ends = (*apps, *(each.state.terminated for each in status.init_container_statuses))
        last, started = _latest(*(e.finished_at for e in ends if e)), _latest(status.start_time)
        if last < started:
            return 0
        # A node's clock is behind by at least as much as the pod seems to start before its bind.
        return last + (max(0, _latest(self.scheduled_at) - started) if started else 0)


def _latest(*stamps: str | None) -> float:
    return max((seconds(stamp) for stamp in stamps if stamp), default=0)


async def finished_pods(client: KubeClient) -> AsyncGenerator[FinishedPod]:
    """The finished pods that had a node, read a page at a time."""
    async for page in pages(client, "/api/v1/pods", FinishedPod, {"fieldSelector": _FINISHED}):
        async for pod in sliced(page.items or ()):
            yield pod
