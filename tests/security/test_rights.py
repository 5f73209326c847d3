"""What the checks of a tenant cost, and how long their results last."""

import asyncio
import contextlib
import time
from collections import Counter
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from aiohttp.test_utils import make_mocked_request

from consumers.api.throttle import in_turn
from consumers.explain.sight import EVERYTHING, Sight
from consumers.leadership.forwarding import Forwarder
from consumers.security import logins
from consumers.security.callers import CALLER, Caller
from consumers.security.logins import Logins
from consumers.security.rights import Rights
from pipeline.events import encode
from pipeline.kube.client import ApiError
from pipeline.logins import User
from pipeline.tokens import TOKEN_S
from tests.support.servers import background, until

ANN = User("ann", groups=["ml"])


class Authorizer:
    def __init__(self, monkeypatch):
        self.now, self.reviews, self.at_once, self.most, self.fails = 0, 0, 0, 0, False
        self.namespaces, self.granted = {f"n{number}" for number in range(500)}, {"n1"}
        monkeypatch.setattr(
            "consumers.security.rights.time", SimpleNamespace(monotonic=lambda: self.now)
        )
        self.rights = Rights(self, lambda: self.namespaces)

    async def call(self, method, path, body, **_):
        self.reviews, self.at_once = self.reviews + 1, self.at_once + 1
        self.most = max(self.most, self.at_once)
        await asyncio.sleep(0)
        self.at_once -= 1
        spec = body["spec"]
        namespace = spec["resourceAttributes"].get("namespace")
        if self.fails and namespace:
            raise ApiError("it is away")
        return encode({"status": {"allowed": "ml" in spec["groups"] and namespace in self.granted}})

    async def after(self, seconds, *named, user=ANN):
        """The namespaces that they see, and the reviews that it took."""
        self.now, self.reviews = self.now + seconds, 0
        return (await self.rights.sight(user, named)).namespaces, self.reviews


@pytest.fixture
def cluster(monkeypatch):
    return Authorizer(monkeypatch)


async def test_all_namespaces_are_asked_about_rarely_and_ones_own_often(cluster):
    assert await cluster.after(0) == ({"n1"}, 502)
    assert await cluster.after(20) == ({"n1"}, 0)
    cluster.namespaces.add("new")
    cluster.granted |= {"new", "n2", "n3"}
    assert await cluster.after(1) == ({"n1", "new"}, 1)
    assert await cluster.after(1, "n2") == ({"n1", "n2", "new"}, 5)
    cluster.granted.remove("n1")
    assert await cluster.after(30) == ({"n2", "new"}, 5)
    assert await cluster.after(300) == ({"n2", "n3", "new"}, 503)


async def test_a_user_of_the_same_name_in_other_groups_gets_nothing(cluster):
    await cluster.after(0)
    assert (await cluster.after(0, user=User("ann")))[0] == set()


async def test_a_failed_review_grants_nothing_and_is_not_remembered(cluster):
    await cluster.after(0)
    cluster.fails = True
    with pytest.raises(ApiError):
        await cluster.after(30)
    cluster.fails, cluster.granted = False, {"n2"}
    assert (await cluster.after(0))[0] == set()
    assert (await cluster.after(0))[0] == {"n2"}


async def test_many_newcomers_keep_to_few_connections(cluster):
    users = [User(str(number), groups=["ml"]) for number in range(10)]
    found = await asyncio.gather(*(cluster.rights.sight(user, ()) for user in users * 3))
    assert (set(found), cluster.reviews) == ({Sight(frozenset(["n1"]))}, 10 * 502)
    assert cluster.most <= 16 + len(users)


async def test_tenants_take_turns_at_a_costly_route_and_leave_places_to_others():
    done, own, served = asyncio.Event(), Sight(frozenset(["n1"])), []

    async def answer(request):
        await done.wait()
        served.append(request[CALLER].name.partition(":")[0])

    handle, calls = in_turn(answer), []
    names = [*(f"system:serviceaccount:n1:{number}" for number in range(20)), *"abcdef"]
    for caller in [*(Caller(name, own) for name in names), Caller("operator", EVERYTHING)]:
        (request := make_mocked_request("GET", "/"))[CALLER] = caller
        calls.append(asyncio.ensure_future(handle(request)))
    await asyncio.sleep(0)
    done.set()
    assert Counter([(await call).status for call in calls]) == {200: 14, 429: 13}
    assert served == ["system", *"abcde", "operator", *["system"] * 7]


def test_a_token_holds_only_under_its_key_and_for_its_time():
    ours, theirs = (Logins(None, lambda key=key: key) for key in (b"ours", b"theirs"))
    token = ours.token_of(ANN)
    assert (ours.user_of(token), theirs.user_of(token), ours.user_of(token[:-9])) == (
        ANN,
        None,
        None,
    )
    old = ours._fernet().encrypt_at_time(encode(ANN), int(time.time()) - TOKEN_S - 1)
    assert ours.user_of(logins.SESSION + old.decode()) is None


async def test_a_login_that_nobody_redeems_is_deleted_in_the_next_round(monkeypatch):
    monkeypatch.setattr(logins, "_SWEEP_S", 0)
    calls = []

    async def call(method, path, *_, **__):
        calls.append(method)
        metadata = {"name": "0.ann", "uid": "u", "creationTimestamp": "2027-01-01T00:00:00Z"}
        return encode({"metadata": {}, "items": [{"metadata": metadata}]})

    async with background(Logins(SimpleNamespace(call=call), bytes).sweep()):
        await until(lambda: "DELETE" in calls, every=0)
    assert calls[:3] == ["GET", "GET", "DELETE"]


@pytest.mark.parametrize(("sight", "forwarded"), [(EVERYTHING, 1), (Sight(frozenset(["n1"])), 0)])
async def test_without_tls_a_standby_answers_a_tenant_itself(sight, forwarded):
    lease, own = SimpleNamespace(leader_url="http://leader.invalid"), AsyncMock()
    async with contextlib.aclosing(Forwarder(None, lease, None, 1, None)) as forwarder:
        forwarder._forward = AsyncMock()
        (request := make_mocked_request("GET", "/"))[CALLER] = Caller("ann", sight)
        await forwarder.preferring_leader(own)(request)
    assert (forwarder._forward.await_count, own.await_count) == (forwarded, 1 - forwarded)
