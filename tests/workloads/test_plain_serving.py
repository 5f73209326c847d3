"""`serving` finds model servers that arena did not make."""

import msgspec

from gpubus.workloads.serving import read_servings
from tests.support.manifests import pod

LWS = "leaderworkerset.sigs.k8s.io/name"
KSERVE = {"serving.kserve.io/inferenceservice": "llama"}


class Lists(dict):
    async def list(self, resource, kind):
        return msgspec.convert(self.get(resource.partition(".")[0], []), list[kind])


def named(name, labels=None, **sections):
    meta = {"name": name, "namespace": "ml", "labels": labels or {}, "ownerReferences": [{}]}
    return {"metadata": meta} | sections


def deployment(name, image, labels=None, command=(), **limits):
    spec = pod(**limits)["spec"]
    spec["containers"][0] |= {"image": image, "command": command}
    template = {"metadata": {"labels": {"app": name}}, "spec": spec}
    content = {"replicas": 2, "selector": {"matchLabels": {"app": name}}, "template": template}
    return named(name, labels, spec=content, status={"availableReplicas": 1})


async def test_engines_and_inference_services_are_found_and_nothing_else():
    door = {"clusterIP": "10.0.0.1", "ports": [{"port": 8000}]}
    lists = Lists(
        deployments=[
            deployment("chat", "vllm/vllm-openai:v0.11.0", gpu=1),
            deployment(
                "own", "example.com/ml", command=["python", "-m", "vllm.entrypoints"], gpu=1
            ),
            deployment("llama-predictor", "vllm/vllm-openai", KSERVE, mem=1024),
            deployment("router", "example.com/vllm-router"),
            deployment("notebook", "jupyter", gpu=1),
        ],
        statefulsets=[
            deployment("big", "vllm/vllm-openai", gpu=8),
            deployment("group-0", "vllm/vllm-openai", {LWS: "group"}, gpu=1),
        ],
        inferenceservices=[named("llama", status={"url": "http://llama.example"}), named("new")],
        services=[named("chat", spec=door | {"selector": {"app": "chat"}}), named("x", spec=door)],
        pods=[named("chat-1", {"app": "chat"}), named("notebook-1", {"app": "notebook"})],
    )
    found = await read_servings(lists, 0)
    assert [(s.name, s.type, s.status, s.ip, s.gpus, len(s.instances)) for s in found] == [
        ("big", "vLLM", "DEGRADED", "N/A", {"whole": 16}, 0),
        ("chat", "vLLM", "DEGRADED", "10.0.0.1", {"whole": 2}, 1),
        ("llama", "KServe", "DEGRADED", "http://llama.example", {"1024Mi": 2}, 0),
        ("new", "KServe", "UNAVAILABLE", "N/A", {}, 0),
        ("own", "vLLM", "DEGRADED", "N/A", {"whole": 2}, 0),
    ]
