"""Wires up `gpubus broker-operator`."""

import asyncio
from pathlib import Path

from gpubus.broker.certificates import Certificates
from gpubus.broker.migration import Migration, retried
from pipeline.bus.settings import KafkaSettings
from pipeline.kube.client import KubeClient
from pipeline.tasks import supervise

_PERIOD_S = 10.0


async def operate(
    kubeconfig: Path | None, namespace: str, broker: str, old_broker: str, folder: Path
) -> None:
    """Run until cancelled. `folder` gets our key, and the file `ready` for the pod's probe."""
    async with KubeClient.connect(kubeconfig) as client:
        certificates = Certificates(client, namespace, broker, folder)
        await retried("making the broker's certificate", certificates.renew)

        async def renew() -> None:
            await certificates.renew()
            await certificates.reload_broker()

        async def keep_renewing() -> None:
            while True:
                await asyncio.sleep(_PERIOD_S)
                await retried("renewing the broker's certificates", renew)

        async def migrate() -> None:
            old = KafkaSettings(address=old_broker)
            await Migration(client, namespace, old, certificates).run()
            (folder / "ready").touch()
            await asyncio.Event().wait()

        await supervise({"certificates": keep_renewing, "migration": migrate})
