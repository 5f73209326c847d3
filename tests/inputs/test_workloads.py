"""Manifests for `gpubus plan -f`, and the node rules that it honours."""

import msgspec
import pytest

from gpubus.inputs.workloads import load_workloads
from pipeline.errors import UsageError
from pipeline.kube.objects import Node
from pipeline.kube.selectors import NodeRules

TEMPLATE = "template: {spec: {containers: [{name: c, resources: {limits: {cpu: 1}, requests: }}]}}"


def load(tmp_path, text):
    (tmp_path / "m.yaml").write_text(text)
    return load_workloads(tmp_path / "m.yaml", 10)


def test_each_kind_gives_its_pods(tmp_path):
    pods, skipped = load(
        tmp_path,
        f"""---
{{kind: Deployment, metadata: {{name: d, namespace: ns}}, spec: {{replicas: 2, {TEMPLATE}}}}}
---
kind: List
items:
  - {{kind: Job, metadata: {{name: j}}, spec: {{parallelism: 5, completions: 1, {TEMPLATE}}}}}
  - {{kind: CronJob, metadata: {{name: c}}, spec: {{jobTemplate: {{spec: {{{TEMPLATE}}}}}}}}}
  - {{kind: DaemonSet, metadata: {{name: every}}, spec: {{{TEMPLATE}}}}}
  - {{kind: ConfigMap, metadata: {{name: m}}}}
  - {{kind: Pod, metadata: {{name: p, annotations: {{day: 2026-01-01}}}}, spec: {{containers: []}}}}
---
""",
    )
    names = [f"{p['metadata']['namespace']}/{p['metadata']['name']}" for p in pods]
    assert (names, skipped) == (
        ["ns/d-0", "ns/d-1", "default/j-0", "default/c-0", "default/p"],
        ["DaemonSet/every"],
    )
    assert pods[0]["spec"]["containers"][0]["resources"]["requests"] == {"cpu": 1}


WRONG = {
    "not YAML": ("a: [", "is not YAML"),
    "no kind": ("a: b", "document 1 has no 'kind'"),
    "a list": ("- a", "is misshapen"),
    "a word for a count": (f"{{kind: Job, metadata: {{name: j}}, spec: {{parallelism: many, {TEMPLATE}}}}}", "parallelism is 'many'"),
    "too many": (f"{{kind: Job, metadata: {{name: j}}, spec: {{parallelism: 9999999999, {TEMPLATE}}}}}", "plan fewer replicas"),
    "a wrong type": ("{kind: Pod, metadata: {name: p}, spec: {containers: [], nodeSelector: {a: 1}}}", "nodeSelector"),
}  # fmt: skip


@pytest.mark.parametrize(("text", "message"), WRONG.values(), ids=list(WRONG))
def test_wrong_manifests(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, text)


def required(*terms):
    return {
        "affinity": {
            "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}
            }
        }
    }


def term(key, operator, *values, of="matchExpressions"):
    return {of: [{"key": key, "operator": operator, "values": values}]}


TAINT = {"taints": [{"key": "k", "value": "v", "effect": "NoSchedule"}]}
RULES = {
    "any term will do": (required(term("n", "In", "1"), term("n", "Gt", "7")), {}, True),
    "a number": (required(term("n", "Lt", "8")), {}, False),
    "a missing label is not in": (required(term("other", "NotIn", "x")), {}, True),
    "by name": (required(term("metadata.name", "In", "b", of="matchFields")), {}, False),
    "an empty term": (required({}), {}, False),
    "a tolerated taint": ({"tolerations": [{"key": "k", "value": "v"}]}, TAINT, True),
    "another value": ({"tolerations": [{"key": "k", "value": "w"}]}, TAINT, False),
    "everything tolerated": (
        {"tolerations": [{"operator": "Exists"}]},
        TAINT | {"unschedulable": True},
        True,
    ),
    "a cordoned node": ({}, {"unschedulable": True}, False),
}


@pytest.mark.parametrize(("spec", "node_spec", "accepted"), RULES.values(), ids=list(RULES))
def test_node_rules(spec, node_spec, accepted):
    node = msgspec.convert(
        {"metadata": {"name": "a", "labels": {"n": "8"}}, "spec": node_spec}, Node
    )
    assert (msgspec.convert(spec, NodeRules).obstacle(node) is None) == accepted
