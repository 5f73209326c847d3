"""Where the names of `gpubus.__all__` come from."""

from consumers.api.models import DriftItem as DriftItem
from consumers.api.models import GpuItem as GpuItem
from consumers.api.models import Listing as Listing
from consumers.api.models import NodeItem as NodeItem
from consumers.api.models import PodGpu as PodGpu
from consumers.api.models import PodItem as PodItem
from consumers.placement.policy import Policy as Policy
from consumers.state.partitioning import PartitioningState as PartitioningState
from consumers.state.snapshot import ClusterSnapshot as ClusterSnapshot
from gpubus.client.server import ServerClient as ServerClient
from gpubus.server import serve as serve
from gpubus.server_settings import ServerSettings as ServerSettings
from pipeline.assignment import Assignment as Assignment
from pipeline.assignment import read_assignment as read_assignment
from pipeline.bus.kafka import KafkaBus as KafkaBus
from pipeline.bus.settings import KafkaSettings as KafkaSettings
from pipeline.errors import GpubusError as GpubusError
from pipeline.events import Decision as Decision
from pipeline.events import GpuSnapshot as GpuSnapshot
from pipeline.events import Heartbeat as Heartbeat
from pipeline.events import PodResourcesSnapshot as PodResourcesSnapshot
from pipeline.events import UsageSnapshot as UsageSnapshot
from pipeline.events import decode as decode
from pipeline.kube.objects import Pod as Pod
from pipeline.manifests import read_request as read_request
from pipeline.request import GpuRequest as GpuRequest
