"""No column or key is dropped without a word."""

import json

import pytest
import yaml
from kubernetes_asyncio import client

from gpubus.inputs.jobs import load_jobs
from gpubus.inputs.nodes import load_nodes
from gpubus.inputs.pods import load_pods
from gpubus.inputs.prices import Prices
from gpubus.inputs.quotas import load_quotas
from pipeline.errors import UsageError
from pipeline.events import encode
from tests.support.manifests import decoded, pod
from tests.support.quotas import capped, elastic

TABLES = {
    load_jobs: ("job,submit_s,duration_s,gpus_per_pod", "x,1,1,1"),
    load_pods: ("name,cpu_milli,memory_mib,num_gpu,gpu_milli", "x,1,1,1,1000"),
    load_nodes: ("sn,cpu_milli,memory_mib,gpu,model", "a,1000,1024,1,T4"),
    Prices: ("model,price", "T4,1"),
}


def table(tmp_path, load, *columns):
    header, row = TABLES[load]
    (tmp_path / "t.csv").write_text(f"{header},{','.join(columns)}\n{row}{',1' * len(columns)}")
    return load(tmp_path / "t.csv")


MEANT = [
    *((load_jobs, name, "pods") for name in ("num_pods", "Pod Count", "replicas", "nWorkers", "psod")),
    *((load_jobs, name, "gpu_milli") for name in ("gpu_mili", "gpuMilli", "gpu_fraction", "gpu_mem_mib")),
    *((load_jobs, name, "cpu_milli") for name in ("cpu_mili", "cpus", "num_cpu", "cpu_per_pod")),
    *((load_jobs, name, "memory_mib") for name in ("memory", "mem_gb", "memroy_mib")),
    *((load_jobs, name, "team") for name in ("namespace", "taem", "teams", "vc")),
    *((load_pods, name, "gpu_spec") for name in ("gpu_type", "GPU Model", "gpu_specs")),
    *((load_nodes, name, "gpu_memory_mib") for name in ("vram", "gpu_memory")),
]  # fmt: skip


@pytest.mark.parametrize(("load", "column", "meant"), MEANT)
def test_a_column_that_stands_for_an_absent_one_is_refused(tmp_path, load, column, meant):
    with pytest.raises(UsageError, match=f"line 1: .* stand for {meant}; give it as {meant}"):
        table(tmp_path, load, column)


@pytest.mark.parametrize("load", TABLES)
def test_other_columns_are_named_once(tmp_path, capsys, load):
    for _ in range(2):
        table(tmp_path, load, "qos", "pod_phase", "gpu_util", "host", "node", "")
    (line,) = capsys.readouterr().err.splitlines()
    assert "not used: qos, pod_phase, gpu_util, host, node, column " in line


def test_a_synonym_beside_the_column_itself_is_only_unused(tmp_path, capsys):
    (job,) = table(tmp_path, load_jobs, "pods", "num_pods")
    assert (job.pods, capsys.readouterr().err.split()[-1]) == (1, "num_pods")


def mistyped(tmp_path, manifest, right, wrong):
    text = json.dumps(manifest)
    assert right in text
    (tmp_path / "f.json").write_text(text.replace(right, wrong))
    return tmp_path / "f.json"


ELASTIC, CAPPED = elastic("ml", 1, 2, key="nvidia.com/gpu"), capped("ml", mem=1)
QUOTA_MISTAKES = [
    (ELASTIC, '"max"', '"Max"', "no key Max .* min, max"),
    (ELASTIC, '"min"', '"guarantee"', "no key guarantee"),
    (ELASTIC, '"spec"', '"Spec"', "no key Spec"),
    (ELASTIC, '"namespace"', '"namespce"', "stand for namespace"),
    (ELASTIC, "nvidia.com/gpu", "nvida.com/gpu", "nvida.com/gpu is not a GPU resource"),
    (CAPPED, '"hard"', '"limits"', "no key limits .* hard"),
    (CAPPED, "limits.", "limit.", "limit.nvidia.com/gpumem is not a GPU resource"),
    (CAPPED, "ResourceQuota", "resourcequota", "resourcequota is not known"),
]


@pytest.mark.parametrize(("quota", "right", "wrong", "message"), QUOTA_MISTAKES)
def test_a_mistyped_quota_is_refused(tmp_path, quota, right, wrong, message):
    with pytest.raises(UsageError, match=message):
        load_quotas(mistyped(tmp_path, quota, right, wrong))


def test_quotas_from_a_cluster_are_read_and_what_is_passed_over_is_named(tmp_path, capsys):
    stored = capped("ml", mem=1, cpu=4) | {"status": {"used": {}}}
    stored["metadata"] |= {"uid": "u", "resourceVersion": "1", "generation": 1}
    items = [stored, {"kind": "Namespace"}, {"kind": "LimitRange"}]
    (tmp_path / "q.yaml").write_text(yaml.safe_dump({"kind": "List", "items": items}))
    assert len(load_quotas(tmp_path / "q.yaml")) == 1
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == ["LimitRange", "cpu"]  # fmt: skip


POD_MISTAKES = {
    '"resources"': '"resource"',
    '"limits"': '"limit"',
    '"nodeSelector"': '"node_selector"',
    '"annotations"': '"annotation"',
    "nvidia.com/gpu": "nvidia/gpu",
    '"cpu"': '"CPU"',
}


@pytest.mark.parametrize(("right", "wrong"), POD_MISTAKES.items())
def test_a_mistyped_pod_is_refused(tmp_path, right, wrong):
    with pytest.raises(UsageError, match=wrong.strip('"')):
        load_pods(mistyped(tmp_path, pod(on="a", gpu=1, cpu=1), right, wrong))


def test_no_field_of_kubernetes_is_taken_for_a_mistake(tmp_path, capsys):
    manifest = json.loads(encode(decoded(pod(gpu=1, **{"amd.com/gpu": 1})))) | {"kind": "Pod"}
    parts = {
        client.V1ObjectMeta: manifest["metadata"],
        client.V1PodSpec: manifest["spec"],
        client.V1Container: manifest["spec"]["containers"][0],
        client.V1PodStatus: manifest["status"],
    }
    # A name is suspect only while the one that it resembles is absent.
    watched = {"annotations", "phase", "initContainers", "nodeName", "tolerations", "restartPolicy"}
    for model, part in parts.items():
        part |= dict.fromkeys(set(model.attribute_map.values()) - part.keys(), "x")
        part |= dict.fromkeys(watched & part.keys())
    (tmp_path / "p.yaml").write_text(yaml.safe_dump({"kind": "List", "items": [manifest]}))
    assert [each.name for each in load_pods(tmp_path / "p.yaml")] == ["default/p"]
    assert capsys.readouterr().err.endswith("resources are not used: amd.com/gpu\n")
