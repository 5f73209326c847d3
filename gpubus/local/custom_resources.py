"""Makes the local stack ready for the mirror's objects, PodGroups, teams, quotas and logins."""

import asyncio
from http import HTTPStatus
from pathlib import Path

from consumers.compat.crds import definitions, pod_group_definitions, quota_definitions
from consumers.security.login_objects import login_definition
from pipeline.errors import GpubusError
from pipeline.kube.client import KubeClient, read_object
from pipeline.kube.failures import ignoring

NAMESPACE = "default"
"""Where `kubectl get gpunodes,gpupods` looks with the stack's kubeconfig."""
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_SERVED_WITHIN_S = 60


async def install_custom_resources(kubeconfig: Path) -> None:
    """Returns once the API server serves them."""
    wanted = [*definitions(), *pod_group_definitions(), *quota_definitions(), login_definition()]
    async with KubeClient.connect(kubeconfig) as client:
        for definition in wanted:
            with ignoring(HTTPStatus.CONFLICT):
                await client.call("POST", DEFINITIONS, definition)
        try:
            async with asyncio.timeout(_SERVED_WITHIN_S):
                for definition in wanted:
                    spec = definition["spec"]
                    group, version = spec["group"], spec["versions"][0]["name"]
                    path = f"/apis/{group}/{version}/{spec['names']['plural']}"
                    while await read_object(client, path, dict) is None:
                        await asyncio.sleep(0.05)
        except TimeoutError:
            raise GpubusError(
                "the API server does not serve its custom resources; see its log"
            ) from None
