"""The kubelet's device plugin API, v1beta1."""

from pathlib import Path

from agents.protos import define

VERSION = "v1beta1"
FOLDER = Path("device-plugins")
"""Within /var/lib/kubelet, even if the kubelet has another root folder."""
SERVICE = "v1beta1.DevicePlugin"
REGISTER = "/v1beta1.Registration/Register"

wire = define(
    VERSION,
    {
        "Options": {1: "bool pre_start_required", 2: "bool get_preferred_allocation_available"},
        "RegisterRequest": {
            1: "string version",
            2: "string endpoint",
            3: "string resource_name",
            4: "Options options",
        },
        "Device": {1: "string id", 2: "string health"},
        "DeviceList": {1: "repeated Device devices"},
        "DeviceIds": {1: "repeated string ids"},
        "Choice": {1: "repeated string available", 2: "repeated string included", 3: "int64 size"},
        "PreferenceRequest": {1: "repeated Choice containers"},
        "PreferenceResponse": {1: "repeated DeviceIds containers"},
        "AllocateRequest": {1: "repeated DeviceIds containers"},
        "Variable": {1: "string key", 2: "string value"},  # On the wire, a map is a list of these.
        "Mount": {1: "string container_path", 2: "string host_path", 3: "bool read_only"},
        "Node": {1: "string container_path", 2: "string host_path", 3: "string permissions"},
        "CdiDevice": {1: "string name"},
        "Answer": {
            1: "repeated Variable envs",
            2: "repeated Mount mounts",
            3: "repeated Node devices",
            5: "repeated CdiDevice cdi_devices",
        },
        "AllocateResponse": {1: "repeated Answer containers"},
    },
)
