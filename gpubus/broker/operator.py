"""Wires up `gpubus broker-operator`."""

import asyncio
from functools import partial
from pathlib import Path

from gpubus.broker.certificates import Certificates
from gpubus.broker.copying import restore_stamps
from gpubus.broker.migration import migrate, retried
from gpubus.broker.pods import ReleasePods
from pipeline.bus.settings import KafkaSettings
from pipeline.kube.client import KubeClient
from pipeline.tasks import supervise

_PERIOD_S = 10.0


async def operate(
    kubeconfig: Path | None, namespace: str, broker: str, old_broker: str, folder: Path
) -> None:
    """Run until cancelled. `folder` gets our key, and the file `ready` for the pod's probe."""
    async with KubeClient.connect(kubeconfig) as client:
        pods = ReleasePods(client, namespace)
        certificates = Certificates(client, namespace, broker, folder)
        await retried("making the broker's certificate", certificates.renew)

        async def tend() -> None:
            await certificates.renew()
            await pods.remove_lost_broker()
            await certificates.reload_broker()

        async def keep_tending() -> None:
            while True:
                await asyncio.sleep(_PERIOD_S)
                await retried("looking after the broker", tend)

        async def take_over() -> None:
            await migrate(pods, KafkaSettings(address=old_broker), certificates)
            (folder / "ready").touch()
            await retried("checking the topics", partial(restore_stamps, certificates.settings))
            await asyncio.Event().wait()

        await supervise({"upkeep": keep_tending, "migration": take_over})
