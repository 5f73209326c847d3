"""Trades a Login's secret for a token that every server accepts, and nothing else does."""

import asyncio
import base64
import hmac
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from http import HTTPStatus

from cryptography.fernet import Fernet, InvalidToken
from msgspec import Struct

from consumers.security.login_objects import NOT_YOURS, POLICY
from pipeline.errors import GpubusError
from pipeline.events import decode, encode
from pipeline.kube.client import ApiError, KubeClient, read_object
from pipeline.kube.failures import attempt, ignoring
from pipeline.kube.objects import KubeStruct
from pipeline.kube.watch import list_of
from pipeline.logins import LOGINS, PROOF, SLOTS, LoginSpec, User, hashed, login_manifest
from pipeline.tasks import Outage
from pipeline.tokens import TOKEN_S

SESSION = "gpubus-session:"
_PROOF = re.compile(rf"{PROOF}([0-9a-f][.a-z0-9]{{0,252}}):(.+)")
_POLICY_PATHS = [
    f"/apis/admissionregistration.k8s.io/v1/validatingadmission{kind}/{POLICY}"
    for kind in ("policies", "policybindings")
]
_IN_FORCE_AFTER = timedelta(seconds=5)
"""An API server takes up a new policy within about a second."""
_SWEEP_S = 15.0


class _Metadata(KubeStruct):
    name: str
    uid: str
    creation_timestamp: datetime


class _Stored(Struct):
    metadata: _Metadata


class _Login(_Stored):
    spec: LoginSpec


class Logins:
    def __init__(self, client: KubeClient, shared_secret: Callable[[], bytes]) -> None:
        """All servers have the same `shared_secret`, and nobody else has it."""
        self._client = client
        self._shared_secret = shared_secret

    async def redeem(self, proof: str) -> User | None:
        """Whose Login it is, if the secret is right. It is then deleted."""
        if not (parts := _PROOF.fullmatch(proof)):
            return None
        login = await read_object(self._client, f"{LOGINS}/{parts[1]}", _Login)
        if login is None or not hmac.compare_digest(login.spec.secret_hash, hashed(parts[2])):
            return None
        await self._delete(login.metadata)
        if not await self._was_checked(login):
            raise GpubusError(
                f"the admission policy {POLICY} is missing, changed or only seconds old, so no "
                "login is believed; try again, or ask an administrator to run helm upgrade"
            )
        return login.spec.user

    def token_of(self, user: User) -> str:
        return SESSION + self._fernet().encrypt(encode(user)).decode()

    def user_of(self, token: str) -> User | None:
        try:
            return decode(self._fernet().decrypt(token.removeprefix(SESSION), TOKEN_S), User)
        except InvalidToken:
            return None

    async def sweep(self) -> None:
        """Deletes the Logins that nobody has redeemed since the last round."""
        outage, seen = Outage(__name__, "deleting unused logins"), set[str]()
        while True:
            await asyncio.sleep(_SWEEP_S)
            with attempt(outage, benign=[HTTPStatus.NOT_FOUND]):
                found = [each.metadata for each in await list_of(self._client, LOGINS, _Stored)]
                old, seen = seen, {each.uid for each in found}
                for login in (each for each in found if each.uid in old):
                    await self._delete(login)

    async def _was_checked(self, login: _Login) -> bool:
        """Whether the policy is older than the Login, and refuses a false one now."""
        made = login.metadata.creation_timestamp
        for path in _POLICY_PATHS:
            found = await read_object(self._client, path, _Stored)
            if found is None or found.metadata.creation_timestamp + _IN_FORCE_AFTER > made:
                return False
        false = login_manifest(User("gpubus:nobody"), SLOTS[0], "")
        try:
            await self._client.call("POST", LOGINS, false, params={"dryRun": "All"})
        except ApiError as error:
            if error.status is None or error.status >= HTTPStatus.TOO_MANY_REQUESTS:
                raise
            return NOT_YOURS in str(error)
        return False

    async def _delete(self, login: _Metadata) -> None:
        with ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            same = {"preconditions": {"uid": login.uid}}
            await self._client.call("DELETE", f"{LOGINS}/{login.name}", same)

    def _fernet(self) -> Fernet:
        key = hmac.digest(self._shared_secret(), SESSION.encode(), "sha256")
        return Fernet(base64.urlsafe_b64encode(key))
