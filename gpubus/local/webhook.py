"""Switches the admission webhook and policies on in the local stack."""

import asyncio
import base64
import contextlib
from http import HTTPStatus
from pathlib import Path
from typing import Any

from consumers.extender.admission import PATH, webhook_configuration
from consumers.security.login_objects import CREATE_RULE, login_policy
from gpubus.local.process import HOST
from pipeline.errors import GpubusError
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.failures import ignoring
from pipeline.kube.webhooks import SERVER_ANNOTATION, WEBHOOKS, probe_webhook
from pipeline.routing import RoutingSettings
from pipeline.routing.creators import plural, policy_objects

_RBAC = "rbac.authorization.k8s.io"


def _self_service() -> list[dict[str, Any]]:
    """What the chart gives everybody, so that `--as` shows a tenant's view here too."""
    named = {"apiVersion": f"{_RBAC}/v1", "metadata": {"name": "gpubus-self-service"}}
    registration = {
        "apiGroups": ["admissionregistration.k8s.io"],
        "resources": ["mutatingwebhookconfigurations"],
        "resourceNames": ["gpubus"],
        "verbs": ["get"],
    }
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": "gpubus-self-service"},
        "subjects": [{"kind": "Group", "name": "system:authenticated"}],
    }
    return [
        *login_policy(),
        named | {"kind": "ClusterRole", "rules": [CREATE_RULE, registration]},
        named | {"kind": "ClusterRoleBinding"} | binding,
    ]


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
        for body in (*policy_objects(), *_self_service()):
            resource = plural(body["kind"]).replace("policys", "policies")
            with ignoring(HTTPStatus.CONFLICT):
                await client.call("POST", f"/apis/{body['apiVersion']}/{resource}", body)
        await client.call("POST", WEBHOOKS, configuration)
        for _ in range(300):
            with contextlib.suppress(ApiError):
                if await probe_webhook(client):
                    return
            await asyncio.sleep(0.1)
    raise GpubusError("the API server does not reach the webhook; see kube-apiserver.log")
