"""Switches the admission webhook on in the local stack."""

import asyncio
import base64
import contextlib
from http import HTTPStatus
from pathlib import Path

from consumers.extender.admission import PATH, webhook_configuration
from gpubus.local.process import HOST
from pipeline.errors import GpubusError
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.failures import ignoring
from pipeline.kube.webhooks import SERVER_ANNOTATION, WEBHOOKS, probe_webhook
from pipeline.routing import RoutingSettings
from pipeline.routing.creators import policy_objects

_POLICY_RESOURCES = "validatingadmissionpolicies", "validatingadmissionpolicybindings"


async def register_webhook(
    kubeconfig: Path,
    port: int,
    authority: Path,
    server: str | None = None,
    routing: RoutingSettings | None = None,
) -> None:
    """Returns once the API server uses it, which is a moment after it is stored."""
    client_config = {
        "url": f"https://{HOST}:{port}{PATH}",
        "caBundle": base64.b64encode(authority.read_bytes()).decode(),
    }
    configuration = webhook_configuration(client_config, routing)
    if server:
        configuration["metadata"]["annotations"][SERVER_ANNOTATION] = server
    async with KubeClient.connect(kubeconfig) as client:
        for resource, body in zip(_POLICY_RESOURCES, policy_objects(), strict=True):
            with ignoring(HTTPStatus.CONFLICT):
                await client.call("POST", f"/apis/{body['apiVersion']}/{resource}", body)
        await client.call("POST", WEBHOOKS, configuration)
        for _ in range(300):
            with contextlib.suppress(ApiError):
                if await probe_webhook(client):
                    return
            await asyncio.sleep(0.1)
    raise GpubusError("the API server does not reach the webhook; see kube-apiserver.log")
