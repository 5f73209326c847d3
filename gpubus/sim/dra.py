"""What NVIDIA's DRA driver publishes of a node's whole cards."""

from collections.abc import Sequence
from http import HTTPStatus

from pipeline.claims import DRA, DRIVER
from pipeline.events import Card
from pipeline.kube.client import KubeClient
from pipeline.kube.failures import ignoring
from pipeline.request import GPU_RESOURCE


async def publish_cards(client: KubeClient, node: str, cards: Sequence[Card]) -> None:
    """The API server drops the class's resource unless it has the gate `DRAExtendedResource`."""
    selector = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'gpu'"
    of_class = {"selectors": [{"cel": {"expression": selector}}]}
    devices = [
        {
            "name": f"gpu-{card.index}",
            "attributes": {
                key: {"string": text}
                for key, text in (("type", "gpu"), ("uuid", card.uuid), ("productName", card.model))
            },
            "capacity": {"memory": {"value": f"{card.memory_mib}Mi"}},
        }
        for card in cards
    ]
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    objects = {
        ("deviceclasses", DRIVER): of_class | {"extendedResourceName": GPU_RESOURCE},
        ("resourceslices", node): {
            "driver": DRIVER,
            "nodeName": node,
            "pool": pool,
            "devices": devices,
        },
    }
    for (kind, name), spec in objects.items():
        with ignoring(HTTPStatus.CONFLICT):
            await client.call("POST", f"{DRA}/{kind}", {"metadata": {"name": name}, "spec": spec})
