"""Finds the Lease's namespace, so that a server with no --namespace joins the others' election.

Only objects that administrators write are believed, since a standby sends its calls to the holder.
"""

from http import HTTPStatus

from consumers.leadership.settings import DEFAULT_NAMESPACE
from pipeline.events import decode
from pipeline.kube.client import KubeClient
from pipeline.kube.failures import ignoring
from pipeline.kube.objects import Named
from pipeline.kube.webhooks import REGISTRATION, Registration

LEASE_NAME = "gpubus"
CALL_S = 3.0
_POINTER = "gpubus-namespace"
"""A Lease in the default namespace that nobody holds. Its annotation names the one in use."""
_ANNOTATION = "gpubus.io/namespace"


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


async def find_namespace(client: KubeClient) -> str:
    """The namespace of the webhook's Service, or else that of the last leader to be given one."""
    if body := await _visible(client, REGISTRATION):
        for hook in decode(body, Registration).webhooks:
            if hook.client_config.service:
                return hook.client_config.service.namespace
    if body := await _visible(client, f"{leases_path(DEFAULT_NAMESPACE)}/{_POINTER}"):
        named = (decode(body, Named).metadata.annotations or {}).get(_ANNOTATION)
        if named and await _visible(client, f"{leases_path(named)}/{LEASE_NAME}"):
            return named
    return DEFAULT_NAMESPACE


async def point_to(client: KubeClient, namespace: str) -> None:
    pointer = {"metadata": {"name": _POINTER, "annotations": {_ANNOTATION: namespace}}}
    leases = leases_path(DEFAULT_NAMESPACE)
    exists = await _visible(client, f"{leases}/{_POINTER}")
    method, path = ("PATCH", f"{leases}/{_POINTER}") if exists else ("POST", leases)
    await client.call(method, path, pointer, timeout_s=CALL_S)


async def _visible(client: KubeClient, path: str) -> bytes | None:
    with ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
        return await client.call("GET", path, timeout_s=CALL_S)
    return None
