"""The namespaces in which pods arrive, and the rules that the operator has set for them."""

from collections.abc import Mapping

from benchmarks.audit import Json
from benchmarks.chaos.facts import BORROWER, LARGE_TEAMS, LARGE_VICTIMS, LENDER
from benchmarks.chaos.member import eventually
from pipeline.kube.client import ApiError, KubeClient

TEAMS = tuple(f"team-{letter}" for letter in "abcdefg")
WITH_BUDGET = TEAMS[:2]
PRIORITIES = {"high": 100, "urgent": 1000}
GUARDED = {"guarded": "true"}
"""The labels of the pods that a disruption budget covers."""
BUDGETS = "/apis/policy/v1/poddisruptionbudgets"
_NOS = "nos.nebuly.com"
QUOTAS = ("/api/v1/resourcequotas", f"/apis/{_NOS}/v1alpha1/elasticquotas")
TREE = "/apis/gpubus.io/v1alpha1/teams"
_LEAST_READY = 2
_MEMORY, _CORES = "nvidia.com/gpumem", "nvidia.com/gpucores"
_CARD = {_MEMORY: 16384, _CORES: 100}
_PARTS = (
    {"hard": {_MEMORY: 0.16}},
    {"hard": {_MEMORY: 0.30, _CORES: 0.15}},
    {"min": {_MEMORY: 0.08}, "max": {_MEMORY: 0.16}},
    {"min": {_MEMORY: 0.14}, "max": {_MEMORY: 0.22}},
    {"min": {_MEMORY: 0.20}, "max": {_MEMORY: 0.30}},
)
"""Of the cluster, for each team. Each asks for about a sixth, so some borrow and some lend."""
_TREE = (
    ("lab", "", {"limit": {"*": 0.28, "V100": 0.13}}),
    ("models", "lab", {"limit": {"*": 0.16}}),
    (TEAMS[5], "models", {"guarantee": {"T4": 0.06}, "limit": {"T4": 0.1}}),
    (TEAMS[6], "lab", {"guarantee": {"*": 0.1}, "limit": {"*": 0.17}}),
)
"""Each Team's name, parent, and parts of the cluster. The last two teams are its leaves."""


async def set_up(client: KubeClient, cards: int, with_quota: int) -> None:
    """The first `with_quota` teams get one."""
    for name, value in PRIORITIES.items():
        body = {"metadata": {"name": name}, "value": value}
        await client.call("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", body)
    for team in (*TEAMS, *LARGE_TEAMS):
        await client.call("POST", "/api/v1/namespaces", {"metadata": {"name": team}})
    for team in WITH_BUDGET:
        spec = {"minAvailable": _LEAST_READY, "selector": {"matchLabels": GUARDED}}
        path = f"/apis/policy/v1/namespaces/{team}/poddisruptionbudgets"
        await client.call("POST", path, {"metadata": {"name": "guarded"}, "spec": spec})
    await _define(client, QUOTAS[1], "ElasticQuota", "Namespaced")
    await _define(client, TREE, "Team", "Cluster")
    for name, parent, shares in _TREE if with_quota > len(_PARTS) else ():
        await _add_team(client, name, parent, shares, cards, listed=name in TEAMS[:with_quota])
    for team, parts in zip(TEAMS[:with_quota], _PARTS, strict=False):
        prefix = "" if "min" in parts else "limits."
        amounts = {
            section: {
                prefix + key: str(int(part * cards * _CARD[key])) for key, part in each.items()
            }
            for section, each in parts.items()
        }
        await _add_quota(client, team, amounts)
    # No other team is guaranteed cores, so these two lend only to each other.
    cores = {_CORES: str(LARGE_VICTIMS * _CARD[_CORES])}
    await _add_quota(client, LENDER, {"min": cores, "max": cores})
    await _add_quota(client, BORROWER, {"min": {_CORES: "0"}, "max": cores})


async def _add_quota(client: KubeClient, team: str, spec: dict[str, dict[str, str]]) -> None:
    elastic = "min" in spec
    kind = {"apiVersion": f"{_NOS}/v1alpha1", "kind": "ElasticQuota"} if elastic else {}
    group, _, plural = QUOTAS[elastic].rpartition("/")
    quota = {**kind, "metadata": {"name": "gpus"}, "spec": spec}
    await client.call("POST", f"{group}/namespaces/{team}/{plural}", quota)


async def _add_team(
    client: KubeClient,
    name: str,
    parent: str,
    parts: Mapping[str, Mapping[str, float]],
    cards: int,
    *,
    listed: bool,
) -> None:
    spec: Json = {
        section: {model: round(part * cards, 1) for model, part in each.items()}
        for section, each in parts.items()
    }
    spec |= {"namespaces": [name] * listed} | ({"parent": parent} if parent else {})
    kind = {"apiVersion": "gpubus.io/v1alpha1", "kind": "Team"}
    await client.call("POST", TREE, {**kind, "metadata": {"name": name}, "spec": spec})


async def _define(client: KubeClient, path: str, kind: str, scope: str) -> None:
    group, name, plural = path.split("/")[2:]
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": name, "served": True, "storage": True, "subresources": {"status": {}}}
    spec = {
        "group": group,
        "scope": scope,
        "names": {"kind": kind, "plural": plural},
        "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
    }
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    await client.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)

    async def served() -> bool:
        try:
            return bool(await client.call("GET", path))
        except ApiError:
            return False

    await eventually(served, f"{kind}s to be served")
