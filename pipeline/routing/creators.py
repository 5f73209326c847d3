"""Notes on a workload who created it, for the pods that its controller creates later.

The webhook writes the note, but lets a workload pass while gpubus is down. So the API server
itself sees to it that a note is true, and stays as it is. docs/teams.md is the user's side.
"""

from typing import Any, NamedTuple

from pipeline.kube.objects import Metadata, Owner
from pipeline.operators import KUBEFLOW_KINDS
from pipeline.teams import USER_ANNOTATION

BUILT_IN = {
    "apps": ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"),
    "batch": ("Job", "CronJob"),
}
OF_OPERATORS = {
    "batch.volcano.sh": ("Job",),
    "jobset.x-k8s.io": ("JobSet",),
    "kubeflow.org": KUBEFLOW_KINDS,
    "leaderworkerset.x-k8s.io": ("LeaderWorkerSet",),
    "ray.io": ("RayCluster", "RayJob", "RayService"),
    "trainer.kubeflow.org": ("TrainJob",),
}
WORKLOADS = BUILT_IN | OF_OPERATORS
"""The kinds that get a note, by their API group."""
CONTROLLER_MANAGER = "system:kube-controller-manager"
SERVICE_ACCOUNT = "system:serviceaccount:"
OWN_CONTROLLERS = (CONTROLLER_MANAGER, f"{SERVICE_ACCOUNT}kube-system:")
"""How the names of Kubernetes' own controllers begin."""

_POLICY = "gpubus-people"
_SYSTEM, _FOR = "system:", " for "
_ACCOUNT = "request.userInfo.username"
_IS_REPLICA_SET = "request.kind.kind == 'ReplicaSet'"
_KEY_IN_CEL = (
    f"'gpubus.io/' + ({_IS_REPLICA_SET} ? 'deployment' : request.kind.kind.lowerAscii())"
    " + '-creator'"
)


class Creator(NamedTuple):
    account: str = ""
    owner_uid: str = ""
    """The owner that a controller created it for. Its owner references can be edited later."""


def plural(kind: str) -> str:
    return f"{kind.lower()}s"


def controller_of(metadata: Metadata) -> Owner | None:
    return next((each for each in metadata.owner_references or () if each.controller), None)


def note_key(kind: str) -> str:
    """Each kind has its own, since operators copy annotations to objects that they create.

    A Deployment's controller does so too, and thereby gives a ReplicaSet its note.
    """
    return f"gpubus.io/{'deployment' if kind == 'ReplicaSet' else kind.lower()}-creator"


def write_note(account: str, metadata: Metadata) -> str:
    owner = controller_of(metadata)
    return account + _FOR + owner.uid if owner and account.startswith(_SYSTEM) else account


def read_note(kind: str, metadata: Metadata) -> Creator:
    note = (metadata.annotations or {}).get(note_key(kind), "")
    return Creator(*note.split(_FOR, 1)) if note.startswith(_SYSTEM) else Creator(note)


def _annotation(of: str, key: str) -> str:
    return f"({of} == null ? '' : {of}.metadata.?annotations.orValue({{}})[?{key}].orValue(''))"


NOTE_CHANGES = f"{_annotation('object', _KEY_IN_CEL)} != {_annotation('oldObject', _KEY_IN_CEL)}"
"""In CEL."""
NOTE_IS_COPIED = f"{_IS_REPLICA_SET} && {list(OWN_CONTROLLERS)}.exists(c, {_ACCOUNT}.startsWith(c))"
"""In CEL: the note comes from a Deployment, where it was checked."""


def workload_rules(*parts: str) -> list[dict[str, Any]]:
    """Admission rules for `WORKLOADS`, and for their subresources in `parts`."""
    return [
        rule(group, [plural(kind) + part for kind in kinds for part in ("", *parts)])
        for group, kinds in WORKLOADS.items()
    ]


def rule(group: str, resources: list[str]) -> dict[str, Any]:
    return {
        "apiGroups": [group],
        "apiVersions": ["*"],
        "resources": resources,
        "operations": ["CREATE", "UPDATE"],
    }


def policy_objects() -> list[dict[str, Any]]:
    """The ValidatingAdmissionPolicy and its binding."""
    truthful = (
        f"variables.now == {_ACCOUNT} || {_ACCOUNT}.startsWith('{_SYSTEM}') && "
        "object.metadata.?ownerReferences.orValue([])"
        f".exists(owner, variables.now == {_ACCOUNT} + '{_FOR}' + owner.uid)"
    )
    # A status update may carry annotations, and a Binding's are copied to its pod.
    pods = rule("", ["pods", "pods/status", "pods/binding", "bindings"])
    variables = {
        "pod": "request.kind.group == ''",
        "key": f"variables.pod ? '{USER_ANNOTATION}' : {_KEY_IN_CEL}",
        "now": _annotation("object", "variables.key"),
        "before": _annotation("oldObject", "variables.key"),
    }
    validation = {
        # The webhook sees every new pod that is ours. A workload that loses its note is nobody's.
        "expression": (
            "variables.now == variables.before || (variables.pod"
            " ? request.kind.kind == 'Pod' && oldObject == null"
            f" : variables.now == '' || {NOTE_IS_COPIED} || oldObject == null && ({truthful}))"
        ),
        "reason": "Forbidden",
        "messageExpression": (
            "'only gpubus may set, change or remove the annotation ' + variables.key + ', which "
            "says whose work this is; leave it out of a new object, and leave it as it is on an "
            "existing one'"
        ),
    }
    policy = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [pods, *workload_rules("/status")]},
        "variables": [{"name": name, "expression": cel} for name, cel in variables.items()],
        "validations": [validation],
    }
    return with_binding(_POLICY, policy)


def with_binding(name: str, policy: dict[str, Any]) -> list[dict[str, Any]]:
    """The ValidatingAdmissionPolicy that has this spec, and the binding that enforces it."""
    specs = {
        "ValidatingAdmissionPolicy": policy,
        "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
    }
    version = "admissionregistration.k8s.io/v1"
    return [
        {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}
        for kind, spec in specs.items()
    ]
