"""A real Prometheus scrapes as the chart's ServiceMonitor says, with the chart's roles."""

import base64
import contextlib
import json

import pytest
import yaml

from consumers.security.sources import SecretSource
from gpubus.local import install
from gpubus.local.process import HOST, Child, free_port
from gpubus.server_settings import SecuritySettings
from tests.chart.helm import render
from tests.support.cluster import Cluster
from tests.support.servers import until
from tests.support.service import service

RBAC = "/apis/rbac.authorization.k8s.io/v1"


async def test_only_allowed_scrapers_get_the_metrics(plane, api, namespace, tmp_path):
    named = {"kind": "ServiceAccount", "name": "named", "namespace": namespace}
    values = {"serviceMonitor": {"enabled": True}, "rbac": {"metricsReaders": [named]}}
    objects, core = await render(values, namespace), f"/api/v1/namespaces/{namespace}"
    (endpoint,) = objects["ServiceMonitor", "gpubus"]["spec"]["endpoints"]
    ports = {each["name"]: each["port"] for each in objects["Service", "gpubus"]["spec"]["ports"]}
    assert ports[endpoint["port"]] == 443
    source = SecretSource(namespace, "gpubus-tls", [f"gpubus.{namespace}.svc"], "scheduler")
    security = SecuritySettings(free_port(), source, "scheduler")

    async def stored(reference):
        secret = json.loads(await api.call("GET", f"{core}/secrets/{reference['name']}"))
        return base64.b64decode(secret.get("data", {}).get(reference["key"], "")).decode()

    async def token(name):
        await api.call("POST", f"{core}/serviceaccounts", {"metadata": {"name": name}})
        reply = await api.call("POST", f"{core}/serviceaccounts/{name}/token", {"spec": {}})
        return json.loads(reply)["status"]["token"]

    async with contextlib.AsyncExitStack() as stack:
        for kind in ("ServiceAccount", "Secret", "ClusterRole", "ClusterRoleBinding"):
            path = f"{RBAC if 'Role' in kind else core}/{kind.lower()}s"
            await api.call("POST", path, objects[kind, "gpubus-metrics"])
            stack.push_async_callback(api.call, "DELETE", f"{path}/gpubus-metrics")
        controller = [
            await install.kubernetes_bin() / "kube-controller-manager",
            *(f"--kubeconfig={plane.kubeconfig}", "--controllers=serviceaccount-token"),
            f"--service-account-private-key-file={plane.key_file}",
            *("--leader-elect=false", "--secure-port=0"),
        ]
        stack.enter_context(Child("tokens", controller, tmp_path))
        await source.read(api)
        server = await stack.enter_async_context(service(plane, api, [], security=security))
        (tmp_path / "ca.crt").write_text(await stored(endpoint["tlsConfig"]["ca"]["secret"]))
        tokens = {
            "monitor": await until(lambda: stored(endpoint["authorization"]["credentials"])),
            "named": await token("named"),
            "tenant": await token("tenant"),
            "nobody": None,
        }
        job = {
            "scheme": endpoint["scheme"],
            "tls_config": {"ca_file": "ca.crt", "server_name": endpoint["tlsConfig"]["serverName"]},
            "static_configs": [{"targets": [f"{HOST}:{security.port}"]}],
        }
        jobs = [
            job | {"job_name": name} | ({"authorization": {"credentials": own}} if own else {})
            for name, own in tokens.items()
        ]
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        address = f"{HOST}:{free_port()}"
        command = [
            await install.program("prometheus", "prometheus=2.34"),
            f"--config.file={tmp_path / 'config.yaml'}",
            *(f"--storage.tsdb.path={tmp_path / 'data'}", f"--web.listen-address={address}"),
        ]
        stack.enter_context(Child("prometheus", command, tmp_path))

        async def outcomes():
            status, text = await Cluster(api, f"http://{address}").http("/api/v1/targets")
            targets = json.loads(text)["data"]["activeTargets"] if status == 200 else ()
            found = {
                t["labels"]["job"]: t["lastError"].partition("status ")[2] or t["health"]
                for t in targets
            }
            return found == {
                "monitor": "up",
                "named": "up",
                "tenant": "403 Forbidden",
                "nobody": "401 Unauthorized",
            }

        await until(outcomes)
        assert (await server.http("/metrics"))[0] == 200
        through_a_proxy = {"X-Forwarded-For": HOST, "Authorization": f"Bearer {tokens['named']}"}
        status, text = await server.http("/metrics", headers=through_a_proxy)
        assert (status, f"TLS port {security.port}" in text) == (403, True)


@pytest.mark.parametrize("readers", [[], None], ids=["new values", "an older release's"])
async def test_the_monitor_trusts_a_supplied_authority(readers):
    tls = {"serverSecret": "ours", "schedulerSecret": "theirs"}
    values = {"serviceMonitor": {"enabled": True}, "tls": tls, "rbac": {"metricsReaders": readers}}
    objects = await render(values)
    (endpoint,) = objects["ServiceMonitor", "gpubus"]["spec"]["endpoints"]
    assert endpoint["tlsConfig"] == {
        "serverName": "gpubus.gpubus.svc",
        "ca": {"secret": {"name": "ours", "key": "ca.crt"}},
    }
    (subject,) = objects["ClusterRoleBinding", "gpubus-metrics"]["subjects"]
    assert ("ServiceAccount", subject["name"]) in objects
