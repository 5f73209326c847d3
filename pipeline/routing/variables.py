"""The environment variables through which a container could get past its booking."""

from collections.abc import Iterator

from pipeline.request import RequestError
from pipeline.routing.manifest import Json

_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_NO_DEVICES = ("none", "void")
_OUR_VARIABLES = (
    _DEVICES,
    "NVIDIA_GPU_MEMORY_LIMIT",
    "NVIDIA_GPU_MEMORY_REQUEST",
    "CUDA_MPS_",
    "ALIYUN_COM_GPU_MEM_",
    "GPUBUS_CONTAINER",
    "GPUBUS_SHARES",
)


def check_variables(container: Json, *, has_gpu: bool) -> Iterator[str]:
    """Mends those whose intent is plain, and yields the warnings. Raises RequestError."""
    for variable in list(container.get("env") or ()):
        name = variable.get("name", "")
        devices = variable.get("value", "") if name == _DEVICES else None
        if variable.get("valueFrom"):
            devices = None
        if has_gpu and devices == "all":
            container["env"].remove(variable)
            yield f"{_DEVICES}=all was removed from {container.get('name')}: it gets its own GPUs"
        elif not has_gpu and devices == "":
            variable["value"] = "void"  # Every runtime reads this as no GPU.
        elif name.startswith(_OUR_VARIABLES) and (has_gpu or devices not in _NO_DEVICES):
            raise RequestError(
                f"container {container.get('name')} sets {name}, which would override its "
                "booked card or limit; remove it, and ask through resources.limits"
            )
