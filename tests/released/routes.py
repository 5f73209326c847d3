"""Lists the routes that a tree serves. Run in a checkout of a release, it prints its fixture."""

import asyncio
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock


async def routes(folder):
    """Those of the server's two ports and of the simulated nodes. Nothing listens or connects."""
    from gpubus import server
    from gpubus.local.certificate import write_certificate
    from gpubus.server_settings import WebhookSettings
    from gpubus.sim.faults import fault_app
    from pipeline.bus.memory import MemoryBus

    kubeconfig, cert, key = (folder / name for name in ("kubeconfig", "cert", "key"))
    context = {"name": "x", "context": {"cluster": "x"}}
    cluster = {"name": "x", "cluster": {"server": "http://127.0.0.1:1"}}
    config = {"current-context": "x", "contexts": [context], "clusters": [cluster]}
    kubeconfig.write_text(json.dumps(config))
    write_certificate(cert, key)
    apps = {"faults": fault_app({})}

    def listening(app, host, port, tls=None):
        apps["webhook" if tls else "server"] = app
        return contextlib.nullcontext()

    webhook = WebhookSettings(8443, cert, key)
    settings = server.ServerSettings(kubeconfig=kubeconfig, webhook=webhook)
    with mock.patch.multiple(server, listening=listening, supervise=mock.AsyncMock()):
        await server.serve(settings, MemoryBus())
    return sorted(
        f"{name} {route.method} {route.resource.canonical}"
        for name, app in apps.items()
        for route in app.router.routes()
    )


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    with tempfile.TemporaryDirectory() as scratch:
        print(*asyncio.run(routes(Path(scratch))), sep="\n")
