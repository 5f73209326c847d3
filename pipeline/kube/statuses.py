"""The rest of a pod's status, which the server does not need and `Pod` leaves out."""

from msgspec import field

from pipeline.kube.objects import ContainerSize, ContainerState, PodStatus


class ContainerStatus(ContainerSize):
    ready: bool = False
    started: bool | None = None
    restart_count: int = 0
    last_state: ContainerState = field(default_factory=ContainerState)


class FullPodStatus(PodStatus):
    host_ip: str = field(default="", name="hostIP")
    pod_ip: str = field(default="", name="podIP")
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()

    def holds(self, condition: str) -> bool:
        return any((each.type, each.status) == (condition, "True") for each in self.conditions)
