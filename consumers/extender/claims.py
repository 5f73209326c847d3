"""Reads the templates and claims that a new pod names, and the pod that a new claim is for."""

import asyncio
from collections.abc import Mapping
from typing import TypeVar
from urllib.parse import quote

from msgspec import Struct, convert

from consumers.state.view import View
from pipeline.claims import DRA
from pipeline.kube.client import KubeClient, read_object
from pipeline.kube.failures import attempt
from pipeline.kube.objects import Named, Pod, PodClaim
from pipeline.routing.claimed import (
    Claimed,
    ClaimSpec,
    beyond_its_turn,
    of_nvidia,
    read_claimed,
    unread,
)
from pipeline.routing.creators import controller_of
from pipeline.routing.manifest import Json, checked
from pipeline.tasks import Outage
from pipeline.teams import payer_of

_READ_S = 1.0
"""Within the 2 s of the webhook that fails open."""
_MOST_CLAIMS, _READS_AT_ONCE = 32, 16
_ENTRY_ANNOTATION = "resource.kubernetes.io/pod-claim-name"
"""On a claim that was made from a template: its pod's name for it."""

T = TypeVar("T")


class _Claim(Struct):
    spec: ClaimSpec


class _NewClaim(Named):
    spec: ClaimSpec


class _Template(Struct):
    spec: _Claim


class ClaimReader:
    def __init__(self, client: KubeClient, view: View) -> None:
        self._client, self._view = client, view
        self._turn = asyncio.Semaphore(_READS_AT_ONCE)
        self._outage = Outage(__name__, "reading the resource claims of new pods")

    async def claimed(self, pod: Pod, known: Mapping[str, ClaimSpec] | None = None) -> Claimed:
        """Nothing is read in a cluster that lacks NVIDIA's classes."""
        view, specs = self._view, dict[str, ClaimSpec | None](known or {})
        if not view.dra.classes:
            return Claimed()
        served = any(map(view.has_node, view.dra.nodes))
        claims = [each for each in pod.spec.resource_claims if each.name not in specs]
        if len(claims) > _MOST_CLAIMS:
            return unread(f"the pod has over {_MOST_CLAIMS} claims; give it fewer", served=served)
        reads = {claim.name: self._spec(pod.metadata.namespace, claim) for claim in claims}
        specs |= zip(reads, await asyncio.gather(*reads.values()), strict=True)
        return read_claimed(pod, specs, view.dra.classes, served)

    def limited(self, pod: Pod) -> bool:
        return self._view.quotas.limits(payer_of(pod))

    async def user_of(self, manifest: Json) -> tuple[Json, Claimed] | None:
        """The pod that a new claim of GPUs is for, and what that pod claims with it.

        A pod may name a claim or a template that is made, or made anew, only after its admission.
        """
        claim, view = convert(manifest, _NewClaim), self._view
        if not (view.quotas.objects and any(of_nvidia(claim.spec, view.dra.classes))):
            return None
        own, owner, user = claim.metadata, controller_of(claim.metadata), None
        entry = (own.annotations or {}).get(_ENTRY_ANNOTATION, "gpu")
        if own.name:  # A generated claim has none yet. Any pod could name this one.
            named = [{"name": entry, "resourceClaimName": own.name}]
            spec = {"containers": [{"name": "main"}], "resourceClaims": named}
            user = {"metadata": {"namespace": own.namespace}, "spec": spec}
        elif owner and _ENTRY_ANNOTATION in (own.annotations or {}):
            user = await self._read("/api/v1", own.namespace, "pods", owner.name, Json)
        if user is None:
            return None
        pod = checked(user)
        return user, beyond_its_turn(pod, await self.claimed(pod, {entry: claim.spec}))

    async def _spec(self, namespace: str, claim: PodClaim) -> ClaimSpec | None:
        if name := claim.resource_claim_template_name:
            found = await self._read(DRA, namespace, "resourceclaimtemplates", name, _Template)
            return found.spec.spec if found else None
        name = claim.resource_claim_name or "-"
        named = await self._read(DRA, namespace, "resourceclaims", name, _Claim)
        return named.spec if named else None

    async def _read(
        self, api: str, namespace: str, kind: str, name: str, shape: type[T]
    ) -> T | None:
        path = f"{api}/namespaces/{quote(namespace, safe='')}/{kind}/{quote(name, safe='')}"
        try:
            with attempt(self._outage):
                async with asyncio.timeout(_READ_S), self._turn:
                    return await read_object(self._client, path, shape)
        except TimeoutError:
            self._outage.failed(f"no answer within {_READ_S:g} s")
        return None
