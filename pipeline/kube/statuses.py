"""The status of a pod's containers. The scheduler needs only their sizes, so `Pod` has no more."""

from msgspec import field

from pipeline.kube.objects import ContainerSize, KubeStruct, PodStatus


class StateDetail(KubeStruct):
    reason: str = ""
    message: str = ""
    signal: int = 0
    exit_code: int = 0
    finished_at: str | None = None

    @property
    def cause(self) -> str:
        """Why the container ended, as kubectl words it."""
        code = f"Signal:{self.signal}" if self.signal else f"ExitCode:{self.exit_code}"
        return self.reason or code


class ContainerState(KubeStruct):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(ContainerSize):
    ready: bool = False
    started: bool | None = None
    restart_count: int = 0
    state: ContainerState = field(default_factory=ContainerState)
    last_state: ContainerState = field(default_factory=ContainerState)


class FullPodStatus(PodStatus):
    reason: str = ""
    host_ip: str = field(default="", name="hostIP")
    pod_ip: str = field(default="", name="podIP")
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()

    def holds(self, condition: str) -> bool:
        return any((each.type, each.status) == (condition, "True") for each in self.conditions)
