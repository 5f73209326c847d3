"""The definition of `Login`, and the policy that makes each one true. See docs/security.md."""

from typing import Any

from pipeline.kube.definitions import resource_definition
from pipeline.logins import API_VERSION, NAME_LENGTH, NAME_WORDS, SLOTS
from pipeline.routing.creators import rule, with_binding

POLICY = "gpubus-logins"
NOT_YOURS = "a Login has to name the user who creates it"
CREATE_RULE = {"apiGroups": ["gpubus.io"], "resources": ["logins"], "verbs": ["create"]}

_GROUP = API_VERSION.partition("/")[0]
_FIELDS = {"username": "''", "uid": "''", "groups": "[]", "extra": "{}"}
"""Those of a user, each with its empty value in CEL."""
_VALIDATIONS = {
    NOT_YOURS: " && ".join(
        f"object.spec.user.?{key}.orValue({empty}) == request.userInfo.?{key}.orValue({empty})"
        for key, empty in _FIELDS.items()
    ),
    "a Login has to have one of its user's own names": (
        f"{list(SLOTS)}.exists(slot, "
        "object.metadata.name == ([slot] + variables.words).join('.').lowerAscii())"
    ),
    # A few labels and annotations may come from the cluster's other webhooks.
    "a Login has to be small, and have no owner and no finalizer": (
        "!has(object.metadata.finalizers) && !has(object.metadata.ownerReferences)"
        " && size(object.metadata.?labels.orValue({})) <= 16"
        " && size(variables.notes) <= 8"
        " && variables.notes.all(key, size(variables.notes[key]) <= 1024)"
        " && size(variables.managed) <= 1"
        f" && variables.managed.all(each, each.apiVersion == '{API_VERSION}'"
        " && each.fieldsV1 == {'f:spec': {}})"
    ),
}
_NAME = "request.userInfo.username"
_VARIABLES = {
    "words": (
        f"(size({_NAME}) > {NAME_LENGTH} ? {_NAME}.substring(0, {NAME_LENGTH}) : {_NAME})"
        f".findAll('{NAME_WORDS}')"
    ),
    "notes": "object.metadata.?annotations.orValue({})",
    "managed": "object.metadata.?managedFields.orValue([])",
}


def login_definition() -> dict[str, Any]:
    """It is in no namespace, so no Login holds up the deletion of one."""

    def texts() -> dict[str, Any]:
        return {"type": "array", "items": {"type": "string"}}

    user = {
        "username": {"type": "string"},
        "uid": {"type": "string"},
        "groups": texts(),
        "extra": {"type": "object", "additionalProperties": texts()},
    }
    spec = {
        "type": "object",
        "required": ["user", "secretHash"],
        "properties": {
            "user": {"type": "object", "properties": user},
            "secretHash": {"type": "string", "pattern": "^[0-9a-f]{64}$"},
        },
        "x-kubernetes-map-type": "atomic",
        "x-kubernetes-validations": [{"rule": "self == oldSelf", "message": "it cannot change"}],
    }
    schema = {
        "description": "Tells the gpubus server who runs a command, and lasts a moment.",
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": spec},
    }
    version = {"schema": {"openAPIV3Schema": schema}}
    return resource_definition(API_VERSION, "Login", "Cluster", version)


def login_policy() -> list[dict[str, Any]]:
    """The ValidatingAdmissionPolicy and its binding."""
    policy = {
        "failurePolicy": "Fail",
        "matchConstraints": {
            "resourceRules": [rule(_GROUP, ["logins"]) | {"operations": ["CREATE"]}]
        },
        "variables": [{"name": name, "expression": cel} for name, cel in _VARIABLES.items()],
        "validations": [
            {"expression": cel, "reason": "Forbidden", "message": message}
            for message, cel in _VALIDATIONS.items()
        ],
    }
    return with_binding(POLICY, policy)
