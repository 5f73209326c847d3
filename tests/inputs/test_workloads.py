"""Manifests for `gpubus plan -f`, and the node rules that it honours."""

import asyncio
import json
import re
import subprocess

import msgspec
import pytest
import yaml

from gpubus.inputs.documents import kubectl_documents
from gpubus.inputs.workloads import load_manifests, load_objects
from gpubus.local import install
from pipeline.errors import UsageError
from pipeline.kube.objects import Node
from pipeline.kube.selectors import NodeRules

TEMPLATE = "template: {spec: {containers: [{name: c, resources: {limits: {cpu: 1}, requests: }}]}}"


def load(tmp_path, text):
    (tmp_path / "m.yaml").write_text(text)
    found = load_manifests([tmp_path / "m.yaml"], 10)
    return found.pods, found.left_out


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


def test_other_kinds_are_named_and_the_rest_of_the_file_is_read(tmp_path):
    pods, skipped = load(
        tmp_path,
        f"""{{apiVersion: batch.volcano.sh/v1alpha1, kind: Job, metadata: {{name: v}}, spec: {{tasks: []}}}}
---
{{apiVersion: serving.kserve.io/v1beta1, kind: InferenceService, metadata: {{name: i}}}}
---
{{kind: deployment, metadata: {{name: typo}}, spec: {{{TEMPLATE}}}}}
---
{{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {{name: n}}}}
---
{{kind: Deployment, metadata: {{name: d}}, spec: {{replicas: , {TEMPLATE}}}}}
""",
    )
    assert (len(pods), skipped) == (1, ["Job/v", "InferenceService/i", "deployment/typo"])


SCALARS = [
    "10:30",
    "1:2:3.5",
    "2026-01-01",
    "2026-01-01T10:00:00Z",
    "=",
    "y",
    "N",
    "yes",
    "Off",
    "tRue",
    "0777",
    "089",
    "0x1F",
    "0o17",
    "0b11",
    "1_000",
    "+12",
    "-0",
    "1e3",
    "1.5e-1",
    "1.",
    ".5",
    "1.10",
    "1.2.3",
    "8k",
    "500m",
    "0x",
    "_",
    "NULL",
    "nULL",
    "'yes'",
    '"1"',
    "1e",
    "12e3456",
]


def test_values_and_keys_are_read_as_kubectl_reads_them(tmp_path):
    text = "apiVersion: example.com/v1\nkind: Thing\nmetadata: {name: t}\nspec:\n"
    text += "  base: &base {a: 1, b: 1}\n  merged: {<<: *base, b: 2}\n  keys: {2: a, on: b}\n"
    text += "  twice: 1\n  twice: 2\n  values:\n" + "".join(f"  - {each}\n" for each in SCALARS)
    (tmp_path / "m.yaml").write_text(text)
    assert kubectl_documents(text)[0]["spec"] == kubectl_reads(tmp_path, "m.yaml")[0]


def kubectl_reads(folder, name, *flags):
    """The `spec` of each object."""
    (folder / "config").touch()
    kubectl = [asyncio.run(install.kubernetes_bin()) / "kubectl", f"--kubeconfig={folder}/config"]
    command = [*kubectl, "label", "--local", f"-f={folder / name}", "a=b", "-ojson", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return [json.loads(each)["spec"] for each in re.findall(r"(?ms)^{.*?^}", done.stdout)]


THING = "apiVersion: example.com/v1\nkind: Thing\nmetadata: {name: t}\nspec: "
JSON = json.dumps(yaml.safe_load(THING + "[é😀, 2.0, a/b]"), indent="\t").replace("a/b", r"a\/b")
TWO = f"{THING}é\r\n---\r\n{THING}2\r\n"
FILES = {
    "PowerShell's UTF-16": TWO.encode("utf-16"),
    "big-endian UTF-16": f"\ufeff{TWO}".encode("utf-16-be"),
    "JSON in UTF-16": JSON.encode("utf-16"),
    "a comment in Latin-1": f"{THING}1 # é".encode("latin-1"),
    "joined files with their marks": f"\ufeff{THING}1\n---\n\ufeff{THING}2".encode(),
    "JSON objects in a row": f"{JSON}{JSON}\n{JSON}".encode(),
    "JSON and then YAML": f"{JSON}\n---\n{THING}1".encode(),
    "anchors defined again": f"{THING}[&a 1, *a, &a 2, *a, &b [&b 3, *b], *b]".encode(),
    "unknown tags": f"{THING}[!x 1, !x true, !x [1], !Ref {{a: 1}}, ! 12, !x , !!python/name:x z]".encode(),
    "known tags": f"{THING}[!!str 1, !!int '3', !!float 1, !!bool yes, !!binary aGk=, !!omap [a: 1]]".encode(),
    "merges in their order": f"{THING}[{{b: 2, <<: {{b: 1}}}}, {{<<: [{{a: 1}}, {{a: 2}}]}}, <<]".encode(),
    "a kind that only sounds like a list": f"{THING}1".replace("Thing", "AllowList").encode(),
}  # fmt: skip


def test_files_and_folders_are_read_as_kubectl_reads_them(tmp_path):
    folder = tmp_path / "all"
    (folder / "deeper").mkdir(parents=True)
    for number, content in enumerate(FILES.values()):
        (folder / f"{number:02}.{('yaml', 'yml', 'json')[number % 3]}").write_bytes(content)
    (folder / "README.md").write_text("[")
    (folder / "deeper/more.yaml").write_text(f"{THING}more")
    specs = [each["spec"] for _, each in load_objects(folder)]
    assert (len(specs), specs) == (18, kubectl_reads(tmp_path, "all"))
    deep = load_manifests([folder], 10, recursive=True)
    assert len(deep.left_out) == len(kubectl_reads(tmp_path, "all", "-R")) == 19
    with pytest.raises(UsageError, match="name a file, or add -R"):
        load_manifests([tmp_path], 10)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
WRONG = {
    "aliases without end": (LAUGHS, "over 2,000,000 values"),
    "a loop": ("&a [*a]", "over 2,000,000 values"),
    "deep nesting": ("[" * 500, "nested over 100 deep"),
    "deep JSON": ('{"a":' * 5000, "nested over 100 deep"),
    "half a character in JSON": (r'{"kind": "\ud800"}', "line 1: found invalid Unicode"),
    "another document's anchor": ("a: &a 1\n---\nb: *a", "line 3: no anchor &a"),
    "a wrong tag": ("a: !!int x", "line 1: 'x' is no"),
    "a Helm template": ("a: {{ .Values.a }}", "a template that is not filled in"),
    "not YAML": ("a: [", "correct the YAML"),
    "a tab": ("a:\n\tb: c", "yaml line 2: .*; correct the YAML, indenting with spaces"),
    "a control character": ("a: \x1b", "yaml: unacceptable character #x001b.*; correct"),
    "an empty name": ("{kind: Pod, metadata: {name: ''}, spec: {containers: []}}", "name is empty"),
    "no name": ("{kind: Pod, spec: {containers: []}}", "has no 'name'"),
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
