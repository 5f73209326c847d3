"""The webhook's registration. Only administrators can write it, so it says where gpubus is."""

from typing import Any

from msgspec import Struct

from pipeline.events import decode
from pipeline.kube.client import KubeClient
from pipeline.kube.objects import KubeStruct, Metadata, Pod
from pipeline.manifests import HAMI_MEMORY
from pipeline.request import GPU_RESOURCE, SCHEDULER_NAME
from pipeline.routing import ROUTING_LABEL, RoutingSettings
from pipeline.routing.registration import SETTINGS_ANNOTATION

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
REGISTRATION = f"{WEBHOOKS}/gpubus"
SERVER_ANNOTATION = "gpubus.io/server"
"""A URL at which the server can be read without a token, as in the local stack."""


class ServiceReference(Struct):
    namespace: str
    name: str
    port: int = 443


class ClientConfig(KubeStruct):
    service: ServiceReference | None = None
    url: str = ""
    ca_bundle: bytes = b""


class Webhook(KubeStruct):
    client_config: ClientConfig
    failure_policy: str = "Fail"
    match_conditions: tuple[object, ...] = ()


class Registration(Struct):
    metadata: Metadata
    webhooks: tuple[Webhook, ...] = ()

    @property
    def routing(self) -> RoutingSettings:
        """The settings that it was made with. Raises MalformedError or UsageError."""
        text = (self.metadata.annotations or {}).get(SETTINGS_ANNOTATION, "{}")
        return decode(text, RoutingSettings)


async def read_registration(client: KubeClient) -> Registration:
    return decode(await client.call("GET", REGISTRATION), Registration)


async def trust(client: KubeClient, authority: bytes) -> None:
    """Have the API server check the webhook against this authority."""
    body = await client.call("GET", REGISTRATION)
    if all(
        hook.client_config.ca_bundle == authority for hook in decode(body, Registration).webhooks
    ):
        return
    # A merge patch replaces the list whole, so it must be the list that was read.
    whole = decode(body, dict[str, Any])
    for hook in whole["webhooks"]:
        hook["clientConfig"]["caBundle"] = authority
    version = {"resourceVersion": whole["metadata"]["resourceVersion"]}
    await client.call("PATCH", REGISTRATION, {"metadata": version, "webhooks": whole["webhooks"]})


async def probe_webhook(client: KubeClient) -> bool:
    """Whether a GPU pod would be routed to our scheduler. Nothing is stored."""
    # A share that opts in is ours under any routing.
    limits = {GPU_RESOURCE: 1, HAMI_MEMORY: 1}
    metadata = {"generateName": "gpubus-probe-", "labels": {ROUTING_LABEL: "enabled"}}
    container = {"name": "main", "image": "none", "resources": {"limits": limits}}
    probe = {"metadata": metadata, "spec": {"containers": [container]}}
    path, params = "/api/v1/namespaces/default/pods", {"dryRun": "All"}
    made = decode(await client.call("POST", path, probe, params=params), Pod)
    return made.spec.scheduler_name == SCHEDULER_NAME
