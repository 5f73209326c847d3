"""Adds the real kube-scheduler, `gpubus serve` and its webhook to a rig whose agent runs."""

import contextlib
import sys
from collections.abc import AsyncIterator

from gpubus.client.server import ServerClient
from gpubus.local.process import HOST, Child, free_port
from gpubus.local.webhook import register_webhook
from pipeline.errors import GpubusError
from tests.kubelet.rig.node import Rig

_WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


@contextlib.asynccontextmanager
async def scheduling(rig: Rig) -> AsyncIterator[str]:
    """Gives the server's URL."""
    plane, port, webhook_port = rig.plane, free_port(), free_port()
    url = f"http://{HOST}:{port}"
    command = [
        *(sys.executable, "-m", "gpubus", "serve", f"--kubeconfig={plane.kubeconfig}"),
        *(f"--kafka={rig.kafka.address}", f"--topic-prefix={rig.kafka.topic_prefix}"),
        *(f"--port={port}", f"--webhook-port={webhook_port}"),
        *(f"--tls-cert-file={plane.cert_file}", f"--tls-key-file={plane.key_file}"),
    ]

    async def node_alive() -> bool:
        with contextlib.suppress(GpubusError):
            return any(n.alive for n in await ServerClient(url).nodes())
        return False

    with Child("server", command, rig.folder) as server, plane.scheduler(url):
        await server.wait_until(node_alive)
        try:
            await register_webhook(plane.kubeconfig, webhook_port, plane.cert_file)
            yield url
        finally:
            async with rig.api() as api:
                await api.call("DELETE", _WEBHOOKS)
