"""Prints one case legibly, and the totals of many."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.judge.case import POOL, ZONE, Case, Json, key_of
from benchmarks.judge.manifests import Workload
from benchmarks.judge.player import Outcome
from benchmarks.judge.pods import read_pod
from benchmarks.judge.record import Aborted, Applied, Bound, Broke, Deleted, Event, Evicted, Gone
from benchmarks.judge.review import Finding

_SEEDS_SHOWN = 8


def story(
    outcome: Outcome,
    asides: Mapping[int, list[str]] | None = None,
    findings: Sequence[Finding] = (),
) -> str:
    """`asides` has lines to print after so many rounds, and `findings` replace the oracle's."""
    asides, findings = asides or {}, findings or outcome.verdict.findings
    lines = [f"Case {outcome.case.name}", *_setting(outcome.case)]
    known: set[str] = set()
    for count, played in enumerate(outcome.record, 1):
        lines.append(f"Step {played.step}, from {played.began:.0f} s to {played.ended:.0f} s")
        for _, event in played.events:
            lines.append(f"  {_event(event, known)}")
        lines += asides.get(count, ())
    waiting = ", ".join(pod.key for pod in outcome.verdict.world.waiting())
    lines.append(f"Still waiting: {waiting or 'nobody'}")
    lines += [f"Finding, {kind}: {text}" for kind, text in findings] or ["No finding"]
    return "\n".join(lines).replace(f"{outcome.case.nodes[0].labels[POOL]}-", "")


def _setting(case: Case) -> Iterator[str]:
    for node in case.nodes:
        cards = f"{node.cards} x {node.model}" + f" ({node.mig_cards} MIG)" * bool(node.mig_cards)
        rest = " ".join(f"{name}={text}" for name, text in node.allocatable.items())
        yield f"  node {node.name}: {cards}, zone {node.labels[ZONE]}, {rest} {node.taint}".rstrip()
    for each in (*case.of_kind("ElasticQuota"), *case.of_kind("PodDisruptionBudget")):
        yield f"  {each['kind']} {key_of(each)}: {each['spec']}"
    for each in case.tree:
        yield f"  {each['kind']} {each['metadata']['name']}: {each['spec']}"
    for each in case.of_kind("PersistentVolume"):
        (term,) = each["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
        yield f"  volume {each['metadata']['name']} on {term['matchExpressions'][0]['values'][0]}"


def _event(event: Event, known: set[str]) -> str:
    match event:
        case Applied(manifest):
            verb = "edit" if key_of(manifest) in known else "create"
            known.add(key_of(manifest))
            return f"{verb} {key_of(manifest)}: {_pod(manifest)}"
        case Bound(key, node, shares):
            cards = [f"{s.card}" + f"@{s.start}" * bool(s.profile) for s in shares]
            return f"  -> {key} starts on {node}" + f", cards {' '.join(cards)}" * bool(cards)
        case Evicted(key, cause, job):
            return f"  -> {key} is evicted for {job or 'no job'} ({cause})"
        case Aborted(key, text):
            return f"  -> {key}: {text}"
        case Broke(text):
            return f"  -> {text}"
        case Deleted(key):
            return f"delete {key}"
        case Gone(key):
            return f"{key} is gone"


def _pod(manifest: Json) -> str:
    pod, resources = read_pod(manifest), manifest["spec"]["containers"][0]["resources"]
    asked = resources["limits"] | resources["requests"]
    terms = {"near": pod.near, "apart from": pod.apart, "spread": pod.spread}
    parts = [
        f"priority {pod.priority}" + " (never preempts)" * (not pod.preempts),
        " ".join(f"{name.removeprefix('nvidia.com/')}={text}" for name, text in asked.items()),
        pod.ask.model,
        pod.gang and f"gang of {pod.gang_size}",
        *(owner["kind"] for owner in manifest["metadata"].get("ownerReferences", ())),
        *(f"on {value}" for key, value in pod.selector.items() if key != POOL),
        *(f"port {port}" for port in pod.ports),
        *(f"volume {claim}" for claim in pod.claims),
        *(
            f"{word} {t.labels['app']} by {t.topology.split('/')[1]}"
            for word in terms
            for t in terms[word]
        ),
        "tolerant" * bool(pod.tolerated),
        f"grace {pod.grace}" * (pod.grace != Workload.grace),
        "gated" * pod.gated,
        pod.person.partition("/")[2],
        "marked" * pod.marked,
        pod.phase,
        "unready" * (not pod.ready),
    ]
    return ", ".join(filter(None, parts))


def totals(reached: Counter[str], found: dict[str, list[str]], cases: int) -> str:
    lines = [f"Of {cases} cases, so many reached:"]
    lines += [f"{count:7}  {situation}" for situation, count in reached.most_common()]
    lines.append("Findings:" if found else "No finding.")
    lines += [f"{len(names):7}  {kind}: {some(names)}" for kind, names in sorted(found.items())]
    return "\n".join(lines)


def some(names: Sequence[str]) -> str:
    return " ".join(names[:_SEEDS_SHOWN]) + " ..." * (len(names) > _SEEDS_SHOWN)
