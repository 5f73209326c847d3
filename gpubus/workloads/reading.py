"""Lists from the API server, of kinds that a cluster may not have."""

from collections.abc import Sequence
from datetime import datetime
from http import HTTPStatus
from typing import TypeVar

from msgspec import Struct

from gpubus.client.scope import Scope
from pipeline.errors import GpubusError
from pipeline.events import MalformedError, decode
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.objects import KubeStruct, Owner
from pipeline.kube.watch import list_of

T = TypeVar("T")


class Meta(KubeStruct):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it.)
    annotations: dict[str, str] = {}  # noqa: RUF012
    owner_references: tuple[Owner, ...] = ()

    @property
    def created(self) -> int:
        return int(self.creation_timestamp.timestamp()) if self.creation_timestamp else 0


def seconds_text(start: float, end: float) -> str:
    """A duration as arena's JSON has it. Clocks differ, so one below zero is zero."""
    return f"{max(0, int(end - start))}s"


class _Version(KubeStruct):
    group_version: str


class _Group(Struct):
    name: str
    versions: list[_Version]


class _Groups(Struct):
    groups: list[_Group]


class _Resource(Struct):
    name: str


class _Resources(Struct):
    resources: list[_Resource]


async def api_groups(client: KubeClient) -> dict[str, list[str]]:
    """The versions of each API group that the cluster serves, such as `apps/v1`."""
    groups = decode(await client.call("GET", "/apis"), _Groups).groups
    return {each.name: [version.group_version for version in each.versions] for each in groups}


class Reader:
    """Asks discovery first, since a missing CRD answers 403 to a user with no rights on it."""

    def __init__(self, client: KubeClient, scope: Scope) -> None:
        self._client = client
        self._scope = scope
        self._groups: dict[str, list[str]] | None = None
        self._served: dict[str, set[str]] = {}
        self.denied: list[str] = []
        """What was to be listed only if allowed, and was not."""

    async def list(
        self, resource: str, kind: type[T], *, name: str = "", if_allowed: bool = False
    ) -> list[T]:
        """`resource` is such as `pods` or `tfjobs.kubeflow.org`. One not installed has no items."""
        parts = [
            await self._list(each, resource, kind, name, if_allowed=if_allowed)
            for each in self._scope.parts
        ]
        return [item for part in parts for item in part]

    async def _list(
        self, scope: Scope, resource: str, kind: type[T], name: str, *, if_allowed: bool
    ) -> Sequence[T]:
        plural, _, group = resource.partition(".")
        try:
            api = await self._api(plural, group) if group else "/api/v1"
            if api is None:
                return []
            path = scope.path(api, plural)
            return await list_of(
                self._client, path, kind, {"fieldSelector": f"metadata.name={name}"} if name else {}
            )
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND and group and self._groups:
                return []  # Discovery goes on naming a CRD for a moment after it is removed.
            cure = "check --kubeconfig"
            if error.status == HTTPStatus.FORBIDDEN:
                if if_allowed:
                    self.denied += [resource] * (resource not in self.denied)
                    return []
                cure = "ask an administrator for that right, or choose another namespace with -n"
            raise GpubusError(f"cannot list {resource}: {error}; {cure}") from error
        except MalformedError as error:
            raise GpubusError(
                f"cannot read the list of {resource} ({error}); compare it with kubectl get"
            ) from error

    async def _api(self, plural: str, group: str) -> str | None:
        if self._groups is None:
            self._groups = await api_groups(self._client)
        for version in self._groups.get(group, ()):
            api = f"/apis/{version}"
            if api not in self._served:
                listed = decode(await self._client.call("GET", api), _Resources).resources
                self._served[api] = {each.name for each in listed}
            if plural in self._served[api]:
                return api
        return None
