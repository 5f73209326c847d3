"""Reads the templates and claims that a new pod names."""

import asyncio
from urllib.parse import quote

from msgspec import Struct

from consumers.state.view import View
from pipeline.claims import DRA
from pipeline.kube.client import KubeClient, read_object
from pipeline.kube.failures import attempt
from pipeline.kube.objects import Pod, PodClaim
from pipeline.routing.claimed import Claimed, ClaimSpec, read_claimed
from pipeline.tasks import Outage

_READ_S = 1.0
"""Within the 2 s of the webhook that fails open."""
_MOST_CLAIMS, _READS_AT_ONCE = 32, 16


class _Claim(Struct):
    spec: ClaimSpec


class _Template(Struct):
    spec: _Claim


class ClaimReader:
    def __init__(self, client: KubeClient, view: View) -> None:
        self._client, self._view = client, view
        self._turn = asyncio.Semaphore(_READS_AT_ONCE)
        self._outage = Outage(__name__, "reading the resource claims of new pods")

    async def claimed(self, pod: Pod) -> Claimed:
        """Nothing is read in a cluster that lacks NVIDIA's classes."""
        view, claims = self._view, pod.spec.resource_claims[:_MOST_CLAIMS]
        if not view.dra.classes:
            return Claimed()
        specs = await asyncio.gather(*(self._spec(pod.metadata.namespace, c) for c in claims))
        by_name = {claim.name: spec for claim, spec in zip(claims, specs, strict=True)}
        return read_claimed(pod, by_name, view.dra.classes, any(map(view.has_node, view.dra.nodes)))

    async def _spec(self, namespace: str, claim: PodClaim) -> ClaimSpec | None:
        template = claim.resource_claim_template_name
        kind = "resourceclaimtemplates" if template else "resourceclaims"
        name = quote(template or claim.resource_claim_name or "-", safe="")
        path = f"{DRA}/namespaces/{quote(namespace, safe='')}/{kind}/{name}"
        try:
            with attempt(self._outage):
                async with asyncio.timeout(_READ_S), self._turn:
                    if template:
                        found = await read_object(self._client, path, _Template)
                        return found.spec.spec if found else None
                    named = await read_object(self._client, path, _Claim)
                    return named.spec if named else None
        except TimeoutError:
            self._outage.failed(f"no answer within {_READ_S:g} s")
        return None
