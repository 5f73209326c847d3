"""Pod addresses, Services and their names, all on the loopback device of the sandbox."""

import asyncio
import contextlib
import itertools
import json
import subprocess
import threading
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from pipeline.kube.client import KubeClient
from tests.kubelet.rig import sandbox

HOSTS = Path("/run/hosts")
"""Every container's /etc/hosts."""


@cache
def add_address(address: str) -> None:
    if not sandbox.inside():
        raise RuntimeError("this would change the machine's network; do it in the sandbox")
    subprocess.run(["ip", "address", "add", f"{address}/32", "dev", "lo"], check=True, timeout=30)


@contextlib.contextmanager
def services(kubeconfig: Path, namespace: str) -> Iterator[None]:
    """Play kube-proxy and the cluster's DNS for one namespace."""
    HOSTS.write_text("127.0.0.1 localhost\n")
    stop = threading.Event()
    thread = threading.Thread(target=asyncio.run, args=[_serve(kubeconfig, namespace, stop)])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(30)


async def _serve(kubeconfig: Path, namespace: str, stop: threading.Event) -> None:
    known = set()
    async with KubeClient.connect(kubeconfig) as api, contextlib.AsyncExitStack() as listeners:
        while not stop.is_set():
            listing = await api.call("GET", f"/api/v1/namespaces/{namespace}/services")
            for service in json.loads(listing)["items"]:
                name, address = service["metadata"]["name"], service["spec"]["clusterIP"]
                if address not in known:
                    known.add(address)
                    add_address(address)
                    for port in service["spec"]["ports"]:
                        relay = partial(
                            _relay, api, namespace, name, port["name"], itertools.count()
                        )
                        server = await asyncio.start_server(relay, address, port["port"])
                        listeners.callback(server.close)
                    with HOSTS.open("a") as hosts:
                        hosts.write(f"{address} {name}.{namespace}.svc\n")
            await asyncio.sleep(0.5)


async def endpoints(api: KubeClient, namespace: str, name: str, port: str) -> list[tuple[str, int]]:
    """The ready pods behind a Service's port."""
    path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
    body = await api.call(
        "GET", path, params={"labelSelector": f"kubernetes.io/service-name={name}"}
    )
    return sorted(
        (endpoint["addresses"][0], target["port"])
        for part in json.loads(body)["items"]
        for endpoint in part["endpoints"] or ()
        for target in part["ports"] or ()
        if endpoint["conditions"]["ready"] and target["name"] == port
    )


async def _relay(
    api: KubeClient,
    namespace: str,
    name: str,
    port: str,
    turns: Iterator[int],
    reader: Any,
    writer: Any,
) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
        if ready := await endpoints(api, namespace, name, port):
            far_reader, far_writer = await asyncio.open_connection(*ready[next(turns) % len(ready)])
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
