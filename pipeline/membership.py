"""Which gang a pod is in, from what it says, its PodGroup and its operator's object."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from pipeline.events import MalformedError
from pipeline.gangs import KUEUE_SIZE, Domain, Post, Said, opts_out, owners_domains, said_at
from pipeline.kube.objects import Named, Pod
from pipeline.kube.templates import pod_of
from pipeline.manifests import read_request
from pipeline.operators import KUBEFLOW_KINDS, LEADER, WORKER, PodSet, pod_sets
from pipeline.pod_groups import PodGroup
from pipeline.request import SCHEDULER_NAME, RequestError

MAX_MEMBERS = 900
"""So many may wait in bind at once: a standby forwards each over a connection of its own."""
WORKLOAD_VERSIONS = (
    ("JobSet", "jobset.x-k8s.io/v1alpha2"),
    ("LeaderWorkerSet", "leaderworkerset.x-k8s.io/v1"),
    ("RayCluster", "ray.io/v1"),
    *((kind, "kubeflow.org/v1") for kind in KUBEFLOW_KINDS),
    ("MPIJob", "kubeflow.org/v2beta1"),
)
"""The kinds that make gangs. A TrainJob, a RayJob and a RayService each own one of these."""


class Terms(Struct, frozen=True, cache_hash=True, gc=False):
    """What has to be there for a gang to start. All members have to agree on the size."""

    size: int = 0
    tasks: tuple[tuple[str, int], ...] = ()
    timeout_s: int = 0
    missing: str = ""
    """The object that has the size, if it is not there."""
    unsized: str = ""
    """The key that should have the size, if that cannot be read."""


class Membership(Struct, frozen=True, gc=False):
    gang: str
    """`namespace/name`."""
    terms: Terms
    task: str = ""
    domains: tuple[Domain, ...] = ()
    run: str = ""
    """Set if its workload makes the whole gang. Another run of that name is then another gang."""
    singly: bool = False
    """Its operator may make the others only once it is bound, and we cannot tell what they need."""
    heads_stay: bool = False
    """Its members without GPUs are not evicted with it: no marker asks for that, or it is Ray."""
    leads: bool = False
    """Its operator makes other members only once it is bound, or ready."""
    owns: bool = False
    """The other members go when it does, and are made anew for its replacement."""
    slot: tuple[str, str] | None = None
    """Its role and Job, if it is such a later member."""


class Role(Struct, frozen=True):
    """A pod set, as a gang sees it."""

    pod: Pod
    said: Said
    """By its template alone."""
    count: int
    needed: int
    has_gpu: bool
    stage: frozenset[str]
    """The roles that have ended before it begins."""
    later: bool
    """It is made only once pods with GPUs run."""
    jobs: int
    exclusive: str

    @property
    def follows(self) -> bool:
        """A gang needs pods with GPUs of it that are made only once others run."""
        return self.has_gpu and self.needed > 0 and bool(self.later or self.exclusive)


class Workload(Struct, frozen=True):
    """What is kept of an operator's object."""

    uid: str
    roles: Mapping[str, Role]
    opts_out: bool
    domains: tuple[Domain, ...]


class WorkloadObject(Named):
    api_version: str = ""
    kind: str = ""
    spec: Any = None


def read_workload(item: WorkloadObject) -> Workload:
    """One without GPUs has no roles, nor has one that cannot be read: its pods start singly."""
    own, roles = item.metadata, dict[str, Role]()
    notes = own.annotations or {}
    manifest = {"apiVersion": item.api_version, "kind": item.kind, "spec": item.spec}
    try:
        for each in pod_sets(manifest | {"metadata": {"annotations": notes}}):
            roles[each.name] = _role(each, item, roles)
    except (ValidationError, MalformedError, KeyError, TypeError, AttributeError):
        roles = {}
    leaves = opts_out(notes | (own.labels or {})) or any(r.said.opts_out for r in roles.values())
    with_gpus = roles if any(role.has_gpu for role in roles.values()) else {}
    return Workload(own.uid, with_gpus, leaves, owners_domains(notes))


def _role(pods: PodSet, item: WorkloadObject, earlier: Mapping[str, Role]) -> Role:
    names = {"name": f"{item.metadata.name}-{pods.name}", "namespace": item.metadata.namespace}
    pod = convert(pod_of({"metadata": names, "spec": {"template": pods.template}}), Pod)
    said = said_at(pod, Post(item.kind, item.metadata.name, pods.name))
    pod.spec.scheduler_name = SCHEDULER_NAME  # Only then are KAI's annotations a request.
    try:
        has_gpu = read_request(pod) is not None or bool(pod.spec.resource_claims)
    except RequestError:
        has_gpu = False
    awaited = {name: earlier[name] for name in pods.after if name in earlier}
    running = [role for name, role in awaited.items() if pods.after[name] == "Ready"]
    ended = {name for name in awaited if pods.after[name] == "Complete"}
    # An MPI launcher may be listed before its workers.
    later = len(awaited) < len(pods.after) or any(role.has_gpu or role.later for role in running)
    return Role(
        pod=pod,
        said=said,
        count=pods.count,
        needed=0 if later and not has_gpu else max(0, pods.needed),
        has_gpu=has_gpu,
        stage=frozenset(ended.union(*(role.stage for role in awaited.values()))),
        later=later,
        jobs=max(1, pods.jobs),
        exclusive=pods.exclusive,
    )


def membership_of(
    said: Said | None, group: PodGroup | None = None, workload: Workload | None = None
) -> Membership | None:
    """`group` and `workload` are those that the pod names, if they exist."""
    if said is None:
        return None
    marked, post = _marked(said, group), said.post
    if not (post and workload and post.role in workload.roles):
        return marked or _by_topology(said, said.owner, said.domains)
    role, fellows = workload.roles[post.role], _fellows(post, workload)
    if marked:  # It may ask for all the pods that exist together, though fewer would be of use.
        elastic = (k for k, r in fellows.items() if not (r.later or r.exclusive or post.group_size))
        fellows |= {key: replace(fellows[key], needed=fellows[key].count) for key in elastic}
    domains = _domains(said, post, workload, marked.domains if marked else said.domains)
    name = post.name if said.marker is None else said.marker.name
    if not (said.marker and _is_operators(said, group)):
        name += _part(post, workload)
    tasks = tuple((key, each.needed) for key, each in fellows.items() if each.needed)
    whole = Terms(sum(count for _, count in tasks), tasks, marked.terms.timeout_s if marked else 0)
    has_gpus = any(each.has_gpu and each.needed for each in fellows.values())
    if marked is None:
        others_are_marked = any(each.said.marker for each in workload.roles.values())
        name += f"-{post.role}" * others_are_marked  # Their marker may have the object's name.
        if workload.opts_out or others_are_marked or not has_gpus or whole.size > MAX_MEMBERS:
            return _by_topology(said, name, tuple(d for d in domains if not d.exclusive))
        if not role.needed:
            return _by_topology(said, f"{name}-{post.role}", domains)
    elif workload.opts_out or not _is_alone(said, marked, group, workload):
        return replace(marked, domains=tuple(d for d in domains if not d.exclusive))
    elif not any(each.has_gpu for each in fellows.values()):
        return None
    # LeaderWorkerSet writes a size of 1 for a group whose leader comes first.
    written = post.kind == "LeaderWorkerSet" and _is_operators(said, group)
    smaller = marked and not written and (marked.terms.size < whole.size or not has_gpus)
    terms = marked.terms if marked and smaller else whole
    later = role.later or bool(role.exclusive and not post.first)
    followed = whole.size <= MAX_MEMBERS and any(each.follows for each in fellows.values())
    return Membership(
        gang=f"{said.namespace}/{name}",
        terms=terms,
        task=marked.task if marked and smaller else post.role,
        domains=domains,
        run=said.lineage if post.kind == "JobSet" else workload.uid,
        heads_stay=marked is None or post.kind == "RayCluster",
        leads=followed and role.has_gpu and not later and terms.size > 1,
        owns=post.kind == "LeaderWorkerSet" and post.role == LEADER,
        slot=(post.role, post.index) if later and role.has_gpu else None,
    )


def later_members(said: Said, workload: Workload) -> Iterator[tuple[Said, Pod, int]]:
    """The pods with GPUs that wait for this one: what each kind will say, and their number."""
    assert said.post is not None
    for name, role in _fellows(said.post, workload).items():
        if role.follows:
            count = role.needed // role.jobs - (not role.later)
            in_job_set = said.post.kind == "JobSet"
            for index in map(str, range(role.jobs)) if in_job_set else [said.post.index]:
                post = replace(said.post, role=name, index=index, first=False)
                task = role.said.task or (name if said.task else "")
                yield (
                    replace(said, post=post, task=task, domains=role.said.domains),
                    role.pod,
                    count,
                )


def _marked(said: Said, group: PodGroup | None) -> Membership | None:
    """By its own marker alone."""
    if (marker := said.marker) is None:
        return None
    name, domains = f"{said.namespace}/{marker.name}", said.domains
    if group:
        terms = Terms(group.size, tuple(group.tasks.items()), group.spec.schedule_timeout_seconds)
        domains += tuple(group.domains(said.task))
    elif marker.kind:
        terms = Terms(missing=f"the PodGroup {name} of {marker.kind}")
    else:
        terms = Terms(marker.size, unsized="" if marker.size else marker.size_key)
    if said.shrinks and 0 < said.job_pods < terms.size:
        terms = replace(terms, size=said.job_pods)
    run = said.lineage if 1 < terms.size <= said.job_pods and not said.post else ""
    return Membership(name, terms, said.task, domains, run, said.singly)


def _by_topology(said: Said, name: str, domains: tuple[Domain, ...]) -> Membership | None:
    """A Job that requires a rack is given one only if all of its pods fit there."""
    if not domains:
        return None
    together = not (said.post or said.opts_out) and any(each.required for each in domains)
    size = said.job_pods if together and 0 < said.job_pods <= MAX_MEMBERS else 1
    run = "" if said.post else said.lineage
    return Membership(f"{said.namespace}/{name}", Terms(size), "", domains, run, heads_stay=True)


def _fellows(post: Post, workload: Workload) -> dict[str, Role]:
    """The roles that run at the same time as the pod's, and have the same marker."""
    own = workload.roles[post.role]
    found = {key: role for key, role in _marked_alike(post, workload) if role.stage == own.stage}
    workers = found.get(WORKER)
    if post.group_size and workers and (workers.has_gpu or not workers.later):
        found[WORKER] = replace(workers, needed=post.group_size - 1)
    return found


def _marked_alike(post: Post, workload: Workload) -> Iterator[tuple[str, Role]]:
    own = workload.roles[post.role].said.marker
    for key, role in workload.roles.items():
        if (role.said.marker and role.said.marker.name) == (own and own.name):
            yield key, role


def _is_operators(said: Said, group: PodGroup | None) -> bool:
    """An operator has written its marker, one for each group of pods."""
    by_kueue = said.marker and said.marker.size_key == KUEUE_SIZE
    return bool(by_kueue or (group and group.metadata.owner_references))


def _is_alone(said: Said, marked: Membership, group: PodGroup | None, workload: Workload) -> bool:
    """The marker's gang has a size, and needs no pods but this workload's, or this group's."""
    assert said.post is not None
    count = said.post.group_size or sum(r.count for _, r in _marked_alike(said.post, workload))
    sized = not (marked.terms.missing or marked.terms.unsized)
    return sized and (marked.terms.size <= count or bool(group and _is_operators(said, group)))


def _part(post: Post, workload: Workload) -> str:
    """What tells the gangs of one workload apart."""
    if post.kind == "LeaderWorkerSet":
        return f"-{post.index}"
    stages = {r.stage: name for name, r in reversed(list(workload.roles.items())) if r.has_gpu}
    own = workload.roles[post.role].stage
    return f"-{stages[own]}" if len(stages) > 1 and own in stages else ""


def _domains(
    said: Said, post: Post, workload: Workload, own: tuple[Domain, ...]
) -> tuple[Domain, ...]:
    roles, in_group = workload.roles, post.kind == "LeaderWorkerSet"
    # To Kueue, a leader that has no template of its own is one of the workers.
    if in_group and roles[LEADER].pod.spec == roles[WORKER].pod.spec:
        own = tuple(replace(d, sharers=WORKER) if d.sharers == LEADER else d for d in own)
    if key := roles[post.role].exclusive:
        own += (Domain(key, True, "group" if in_group else f"{post.role}-{post.index}", True),)
    return tuple(dict.fromkeys((*own, *workload.domains)))
