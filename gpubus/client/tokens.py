"""Short-lived tokens that only gpubus accepts: the user's own credentials never reach it."""

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from http import HTTPStatus

from msgspec import Struct

from gpubus.client.server import ServerClient
from pipeline.errors import GpubusError
from pipeline.events import decode
from pipeline.kube.client import ApiError, KubeClient
from pipeline.kube.credentials import Credentials
from pipeline.kube.failures import ignoring
from pipeline.logins import LOGINS, PROOF, ROUTE, SLOTS, Session, User, login_manifest, login_name
from pipeline.tokens import AUDIENCE, TOKEN_HEADER, TOKEN_S, VIEWER_ACCOUNT

_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


class _TokenReply(Struct):
    status: Session


class _Self(Struct, rename="camel"):
    user_info: User


class _SelfReply(Struct):
    status: _Self


class Tokens:
    """A viewer borrows a service account's token. Anybody else logs in as who they are."""

    def __init__(
        self, credentials: Credentials, server: ServerClient, account: str, namespace: str | None
    ) -> None:
        """`namespace` is the account's, if the server is behind the API server's proxy."""
        self._credentials, self._server = credentials, server
        self._account, self._namespace = account, namespace
        self._lock = asyncio.Lock()
        self._token, self._renew_at = "", 0.0

    def client(self) -> ServerClient:
        return replace(self._server, headers=self._headers, forget=self._forget)

    def _forget(self) -> None:
        self._renew_at = 0.0
        self._credentials.forget()

    async def _headers(self) -> Mapping[str, str]:
        async with self._lock:
            if time.time() >= self._renew_at:
                async with contextlib.aclosing(KubeClient(self._credentials)) as client:
                    self._token = await self._new_token(client)
                self._renew_at = time.time() + TOKEN_S / 2
        return await self._with(self._token)

    async def _with(self, token: str) -> Mapping[str, str]:
        """The API server takes the user's own header off, so only its proxy is sent one."""
        own = await self._credentials.authorization() if self._namespace else None
        return {TOKEN_HEADER: token} | ({"Authorization": own} if own else {})

    async def _new_token(self, client: KubeClient) -> str:
        refusals = [HTTPStatus.FORBIDDEN] if self._account == VIEWER_ACCOUNT else []
        try:
            if self._namespace:
                with ignoring(*refusals):
                    return await self._borrow(client)
            return await self._log_in(client)
        except ApiError as error:
            raise with_cure(error, self._account) from error

    async def _borrow(self, client: KubeClient) -> str:
        path = f"/api/v1/namespaces/{self._namespace}/serviceaccounts/{self._account}/token"
        request = {"spec": {"audiences": [AUDIENCE], "expirationSeconds": TOKEN_S}}
        return decode(await client.call("POST", path, request), _TokenReply).status.token

    async def _log_in(self, client: KubeClient) -> str:
        user = decode(await client.call("POST", _WHO_AM_I, {}), _SelfReply).status.user_info
        secret = secrets.token_urlsafe()
        for slot in random.sample(SLOTS, len(SLOTS)):
            with ignoring(HTTPStatus.CONFLICT):
                await client.call("POST", LOGINS, login_manifest(user, slot, secret))
                break
        else:
            raise GpubusError(
                f"no gpubus server has taken your last {len(SLOTS)} logins; try again in a "
                "minute, or ask an administrator to run `gpubus doctor`"
            )
        proof = f"{PROOF}{login_name(user, slot)}:{secret}"
        logging_in = replace(self._server, headers=lambda: self._with(proof))
        return (await logging_in.fetch(ROUTE, Session)).token


def with_cure(error: ApiError, role: str) -> GpubusError:
    """Each service account has a role of its name, for the people who may use it."""
    grant = f"ask an administrator to bind you to the role {role}"
    cure = grant if error.status == HTTPStatus.FORBIDDEN else "check --kubeconfig"
    return GpubusError(f"{error}; {cure}")
