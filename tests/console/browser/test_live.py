"""The console whose address `gpubus up` prints, with a real scheduler behind it."""

import csv
import json
import re
from datetime import UTC
from pathlib import Path

import pytest
from playwright.async_api import expect

from benchmarks import rig
from gpubus.client.discovery import Access
from gpubus.console.app import serving
from gpubus.stack_file import read_stack_file
from pipeline.kube.client import KubeClient
from tests.support.servers import until

JOBS = "/apis/batch/v1/namespaces/ml/jobs"


@pytest.fixture
async def stack(tmp_path):
    """Its console's address, and a client of its cluster."""
    nodes = tmp_path / "nodes.yaml"
    nodes.write_text(json.dumps({"nodes": [{"name": "a", "gpus": [{"model": "Tesla T4"}] * 2}]}))
    with rig.python("up", tmp_path, "gpubus", "up", f"--dir={tmp_path}", f"--nodes={nodes}") as up:

        async def printed():
            return re.search(r"The console is at (\S+)\n", up.log.read_text())

        await up.wait_until(printed, 1800)
        async with KubeClient.connect(Path(read_stack_file(tmp_path).kubeconfig)) as api:
            yield (await printed())[1], api


def job(name, **spec):
    main = {"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": 2}}}
    pod = {"restartPolicy": "Never", "containers": [main | {"command": ["sleep", "3600"]}]} | spec
    ignoring = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
    return {
        "metadata": {"name": name},
        "spec": {"template": {"spec": pod}, "podFailurePolicy": {"rules": [ignoring]}},
    }


async def test_a_job_is_followed_from_the_map_to_its_bill(stack, page, tmp_path):
    address, api = stack
    await page.goto(address)
    await expect(page.locator("#free")).to_contain_text("2 of 2 free")
    await api.call("POST", "/api/v1/namespaces", {"metadata": {"name": "ml"}})
    high = {"metadata": {"name": "high"}, "value": 10}
    await api.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", high)
    await api.call("POST", JOBS, job("train"))
    await expect(page.get_by_role("img", name="ml, 100% booked")).to_have_count(2)

    async def shows(path, *texts, address=address):
        async def found():
            await page.goto(address + path)
            text = await page.inner_text("main")
            return all(each in text for each in texts)

        await until(found, 120, every=0.5)

    await api.call("POST", JOBS, job("urgent", priorityClassName="high"))
    await shows("jobs", "ml/job/train")
    await shows("queue", "ml/train-")
    await api.call("DELETE", f"{JOBS}/urgent", {"propagationPolicy": "Background"})
    await shows("jobs?name=ml/job/train", "Started again", "1 placed")
    steps = ["Queued", "Started", "Evicted", "Started again"]
    await expect(page.locator(".timeline strong")).to_contain_text(steps)
    await expect(page.locator(".evicted")).to_contain_text("ml/urgent-")
    await shows("teams", "ml (no team)")
    await shows("idle", "ml/train-")
    await page.goto(f"{address}use")
    async with page.expect_download() as download:
        await page.get_by_text("Download CSV").click()
    rows = csv.DictReader((await (await download.value).path()).read_text().splitlines())
    assert {row["namespace"] for row in rows} == {"ml"}

    role = {"kind": "ClusterRole", "name": "cluster-admin"}
    grant = {
        "metadata": {"name": "ada"},
        "roleRef": role,
        "subjects": [{"kind": "User", "name": "ada"}],
    }
    await api.call(
        "POST", "/apis/rbac.authorization.k8s.io/v1/namespaces/default/rolebindings", grant
    )
    async with serving(Access(None, None, tmp_path, as_user="ada"), UTC, 0) as hers:
        await shows("", "0 of 2 free", "You see the work of default", address=hers)
        await expect(page.get_by_role("img", name="another team, 100% booked")).to_have_count(2)
        for path in ("", "node?name=a", "teams", "queue", "jobs", "idle", "use"):
            await page.goto(hers + path)
            await expect(page.locator(".notice")).to_have_count(0)
            assert not re.search(r"\bml\b|train|urgent", await page.inner_html("main")), path
