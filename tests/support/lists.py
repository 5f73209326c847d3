"""What `/v1/nodes` and `/v1/pods` answer, with no server."""

from consumers.api.items import Listing
from consumers.api.lists import NodeItems, PodItems


def listing(source):
    return [item for group in sorted(source.everything()) for item in source.render(group).values()]


def list_nodes(view):
    return Listing(listing(NodeItems(view)))


def list_pods(view):
    return Listing(sorted(listing(PodItems(view)), key=lambda pod: (pod.namespace, pod.name)))
