"""What is written on teams and quotas, in which order, and what `doctor` says of them."""

import json
from types import SimpleNamespace

import pytest

from consumers.api.status import quota_problems, teamless_namespaces
from consumers.controllers.peers import PeerLookout
from consumers.controllers.quotas import QuotaController
from gpubus.doctor.quotas import quotas as check
from pipeline.kube.client import ApiError
from pipeline.quotas import KAI_QUEUE, TEAM
from pipeline.tasks import supervise
from tests.support.quotas import elastic, kai_queue, member, team, typed
from tests.support.servers import background, until
from tests.support.world import World

WINDOW = {"from": "2027-01-15T08:01:00Z", "until": "2027-01-15T08:02:00Z", "guarantee": {"T4": 2}}


def merged(old, patch):
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    return {k: merged(old.get(k), v) if k in patch else v for k, v in (old | patch).items() if v is not None}  # fmt: skip


class Api:
    """Stores the objects, and shows the controller each change as a watch would."""

    def __init__(self, *manifests):
        self.world = World()
        self.world.add_node("n0", 16384, 16384)
        self.view = self.world.view
        self.controller = QuotaController(self.view, self)
        self.objects, self.events, self.patched = {}, [], []
        self.apply(*manifests)

    def apply(self, *manifests):
        for manifest in manifests:
            name = manifest["metadata"]["name"]
            self.objects[name] = self.objects.get(name, {}) | manifest
            self.controller.seen(*typed(self.objects[name]))

    async def call(self, method, path, body):
        if method == "POST":
            self.events.append(body["involvedObject"]["name"])
        else:
            self.patched.append(name := path.split("/")[-2])
            self.apply(merged(self.objects[name], body))

    async def step(self):
        """Returns the names of what it has patched."""
        self.patched = []
        await self.controller.step()
        return self.patched

    def valid(self, name):
        return self.objects[name]["status"]["conditions"][-1]["status"]

    async def findings(self):
        status = SimpleNamespace(
            quota_problems=await quota_problems(self.view.quotas),
            team_notes=self.view.team_notes(),
            teamless_namespaces=await teamless_namespaces(self.view.quotas),
        )
        found = list(check(SimpleNamespace(status=status)))
        assert all(each.level == "warning" and each.cure for each in found)
        return [each.text for each in found]


async def test_the_figures_follow_pods_and_windows_and_then_nothing_is_written():
    api = Api(team("top"), team("a", parent="top", guarantee={"*": 0.5}, windows=[WINDOW]))
    api.world.schedule(member("a1", mem=4096))
    await api.step()
    status = api.objects["top"]["status"]
    assert (status["usedCards"], status["used"]) == (0.25, {"Tesla T4": 0.25})
    assert (status["guarantee"], await api.step()) == ({"*": 0.5}, [])
    api.world.end("a1")
    for guarantee in {"*": 0.5, "T4": 2}, {"*": 0.5}:
        api.world.wait(61, beating=["n0"])
        await api.step()
        assert api.objects["a"]["status"]["guarantee"] == guarantee
    assert "used" not in api.objects["a"]["status"]


async def test_a_problem_and_its_end_pass_a_long_line():
    api = Api(*(team(f"t{n}") for n in range(300)), team("lost", parent="nobody"))
    assert (patched := await api.step())[0] == "lost"
    assert (len(patched), api.events, api.valid("lost")) == (9, ["lost"], "False")
    api.apply(team("nobody"))
    assert ((await api.step())[0], api.valid("lost")) == ("lost", "True")
    api.apply(team("lost", parent="lost"))
    await api.step()
    assert api.events == ["lost", "lost"]


async def test_new_cards_mend_a_guarantee_beyond_the_cluster():
    api = Api(team("a", guarantee={"T4": 3}))
    await api.step()
    await api.step()
    assert (api.valid("a"), api.events) == ("False", ["a"])
    api.world.add_node("n1", 16384)
    await api.step()
    assert api.valid("a") == "True"


async def test_a_queue_is_written_on_only_while_no_kai_runs():
    theirs = {"type": "OverQuota", "status": "False"}
    api = Api(kai_queue("q", parentQueue="nobody") | {"status": {"conditions": [theirs]}})
    api.view.quotas.kai_seen(runs=True)
    assert (await api.step(), api.events) == ([], [])
    assert await api.findings() == ["KAI runs, so its Queues are shown and not enforced"]
    api.view.quotas.kai_seen(runs=False)
    assert (await api.step(), await api.step(), api.valid("q")) == (["q"], [], "False")
    assert api.objects["q"]["status"].keys() == {"conditions"}
    assert api.objects["q"]["status"]["conditions"][0] == theirs


async def test_doctor_names_every_mistake_and_who_is_left_out():
    api = Api()
    api.world.schedule(member("z1", mem=1024))
    assert await api.findings() == []
    api.apply(
        team("a", parent="b"),
        team("b", parent="a"),
        team("c", "a", parent="nobody", guarantee={"H100": 1}),
        elastic("e", 100, name="e"),
    )
    api.world.schedule(member("a1", mem=1024))
    text = "\n".join(await api.findings())
    for words in (
        "Team/a, Team/b: its parents form a cycle",
        "Team/c: its parent nobody does not exist",
        "Team/c: the namespace a is also in the Team a",
        "Team/c: all guarantees add up to 1 H100 beyond the cluster",
        "e/e: all guarantees of memory_mib add up to 102400",
    ):
        assert words in text
    assert text.endswith("using GPUs: z")


@pytest.mark.parametrize("status", [403, 404])
async def test_a_server_without_the_rights_or_the_definitions_gets_ready(status):
    async def call(method, path, **_):
        new = path in (TEAM.path(), KAI_QUEUE.path()) or "kai" in path
        raise ApiError("refused", status if new else 404)

    view, client = World().view, SimpleNamespace(call=call)
    loops = QuotaController(view, client).watchers() | {"peers": PeerLookout(view, client).run}
    assert not view.ready
    async with background(supervise(loops)):
        await until(lambda: view.ready, every=0.01)
    assert ["may not read" in note for note in view.team_notes()] == [True] * (status == 403)


async def test_a_failure_to_look_for_kai_never_starts_enforcing_its_queues():
    api, answer = Api(kai_queue("q")), [503]

    async def call(method, path, **_):
        if answer[0]:
            raise ApiError("refused", answer[0])
        return json.dumps({"metadata": {}, "items": []}).encode()

    lookout, seen = PeerLookout(api.view, SimpleNamespace(call=call)), []
    for answer[0] in (503, 403, 0, 403):
        await lookout.step()
        unsure = "cannot tell" in "".join(api.view.team_notes())
        seen.append((api.view.ready, api.view.quotas.kai_runs, unsure))
    known = (True, False, False)
    assert seen == [(False, False, False), (True, True, True), known, known]
