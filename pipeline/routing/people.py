"""Whose work a new pod is, and what it takes from its owners."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeline.cordon import JOB_DEADLINE_ANNOTATION
from pipeline.gangs import JOB_PODS_ANNOTATION, OWNERS_KEYS
from pipeline.kube.objects import Metadata
from pipeline.routing.creators import BUILT_IN, OWN_CONTROLLERS, SERVICE_ACCOUNT, Creator
from pipeline.routing.markers import Markers
from pipeline.teams import PREEMPTIBILITY_LABEL, QUEUE_LABEL, VOLCANO_MARK

INHERITED_LABELS = (QUEUE_LABEL, PREEMPTIBILITY_LABEL)


class SharedAccounts(NamedTuple):
    """Accounts that create pods for many people, and name each one in a label."""

    label: str = ""
    names: tuple[str, ...] = ()
    """With none, any service account is one, but only for pods that have no owner."""


class Ancestor(NamedTuple):
    """A workload that owns a pod, or owns its owner."""

    group: str
    uid: str
    creator: Creator
    markers: Markers
    selects_by: frozenset[str]
    """Those of `INHERITED_LABELS` that its selector reads."""
    notes: Mapping[str, str]
    """What it hands down to its pods as annotations."""


def person_of(
    pod: Metadata, account: str, ancestors: Sequence[Ancestor], shared: SharedAccounts
) -> str:
    """The person behind the `account` that creates the pod, or "" if that cannot be known.

    `ancestors` has the nearest first.
    """
    creator = Creator(account, ancestors[0].uid if ancestors else "")
    for owner in ancestors:
        if creator.owner_uid != owner.uid or not _controls(creator.account, owner, pod.namespace):
            break
        creator = owner.creator
    if shared.names:
        names_people = creator.account in shared.names
    else:
        names_people = account.startswith(SERVICE_ACCOUNT) and not pod.owner_references
    if names_people and (named := (pod.labels or {}).get(shared.label)):
        return named
    return "" if creator.account.startswith(OWN_CONTROLLERS) else creator.account


def _controls(account: str, owner: Ancestor, namespace: str) -> bool:
    """Whether to believe the account that it acts for this owner. Anyone can write a reference."""
    if owner.group in BUILT_IN:
        return account.startswith(OWN_CONTROLLERS)
    tenants = f"{SERVICE_ACCOUNT}{namespace}:"
    return account.startswith(SERVICE_ACCOUNT) and not account.startswith(tenants)


def inherited(pod: Metadata, ancestors: Sequence[Ancestor]) -> dict[str, Mapping[str, str | None]]:
    """The `labels` and `annotations` that the pod takes from its owners.

    As in KAI, the top owner has the last word on labels. But a controller would replace for ever a
    pod that its selector no longer matches.

    Of annotations the nearest counts, but only a pod's Job may say how large and how long it is.
    """
    labels = {
        key: owner.markers.labels[key]
        for owner in ancestors
        for key in INHERITED_LABELS
        if key in owner.markers.labels and key not in ancestors[0].selects_by
    }
    given = {key: value for owner in reversed(ancestors) for key, value in owner.notes.items()}
    own = (pod.annotations or {}).keys() & {*OWNERS_KEYS, VOLCANO_MARK}
    own |= (pod.labels or {}).keys() & {VOLCANO_MARK}
    of_job = dict.fromkeys((JOB_PODS_ANNOTATION, JOB_DEADLINE_ANNOTATION))
    notes = {**of_job, **{key: value for key, value in given.items() if key not in own}}
    return {"labels": labels, "annotations": notes}
