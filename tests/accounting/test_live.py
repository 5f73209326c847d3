"""`report`, `idle` and `history --at` against a server on real Kafka. The test is the scheduler."""

import contextlib
import csv
import json
import time
from datetime import UTC, datetime

import pytest
from aiohttp import web
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.admin import CreateAclsRequest

from gpubus.local.process import HOST, free_port
from gpubus.server import ServerSettings, serve
from gpubus.sim.fleet import run_fleet
from pipeline.bus.kafka import KafkaBus
from pipeline.bus.kafka_topics import check_accounts_topic, ensure_topics
from pipeline.errors import UsageError
from pipeline.kube.client import ApiError
from pipeline.kube.stamps import seconds
from pipeline.topics import Topic, initial_config
from tests.support.bus import events
from tests.support.cluster import Cluster, args, binding
from tests.support.manifests import pod
from tests.support.proxy import proxied_api
from tests.support.servers import background, until
from tests.support.service import node

WITNESS = "/api/v1/namespaces/default/configmaps/gpubus-accounts"
TOPIC, CLUSTER, LITERAL, ALL, CREATE, DENY, ALLOW = 2, 4, 3, 2, 5, 2, 3


@pytest.fixture
async def serving(plane, api, kafka_settings, command):
    """Starts a server, as often as the test likes, beside one simulated node."""
    port = free_port()
    cluster = Cluster(api, f"http://{HOST}:{port}")
    command.setenv("GPUBUS_SERVER", cluster.server)

    @contextlib.asynccontextmanager
    async def start(kubeconfig=plane.kubeconfig):
        settings = ServerSettings(kubeconfig=kubeconfig, port=port, account_labels=("team",))
        async with (
            contextlib.aclosing(KafkaBus(kafka_settings)) as cluster.bus,
            background(serve(settings, cluster.bus)),
        ):
            await cluster.until_alive({"a"})
            yield cluster

    async with (
        contextlib.aclosing(KafkaBus(kafka_settings)) as bus,
        background(run_fleet([node("a", 16000)], plane.kubeconfig, bus, free_port())),
    ):
        yield start


async def schedule(cluster, name, load, seconds=None):
    use = {"sim.gpubus.io/memory-percent": "25", "sim.gpubus.io/load-percent": str(load)}
    manifest = pod(name, gpu=1, mem=8000, annotations=use, spec={"schedulerName": "gpubus"})
    manifest["metadata"]["labels"] = {"team": f"00{load}"}
    if seconds:
        manifest["metadata"]["annotations"]["sim.gpubus.io/run-seconds"] = str(seconds)
        manifest["spec"]["restartPolicy"] = "Never"
    (created,) = await cluster.create(manifest)
    assert (await cluster.verb("filter", args(created, "a")))["NodeNames"] == ["a"]
    assert not (await cluster.verb("bind", binding(created, "a")))["Error"]


async def use_of(cluster, name):
    status, text = await cluster.http("/v1/idle")
    items = json.loads(text)["items"] if status == 200 else []
    return next((item for item in items if item["pod"] == name and item["measured_seconds"]), None)


async def test_the_commands_across_a_restart(serving, command, tmp_path):
    async with serving() as cluster:
        before = time.time()
        await schedule(cluster, "rests", 0)
        await schedule(cluster, "works", 7)
        await until(lambda: use_of(cluster, "works"))
        idle_s = (await until(lambda: use_of(cluster, "rests")))["idle_seconds"]
        both = datetime.now(UTC).isoformat()
        table = await command.words("idle")
        assert table.index("default/rests") < table.index("default/works")
        assert "7% 2000/8000 nvidia.com/gpumem: 2560 would do, by its peak over" in table
        assert (await command.json("idle --by namespace"))["items"][0]["gpus"] == 1
        await cluster.delete("works", gracePeriodSeconds=0)
        await cluster.until_booked("a", [8000])
        held_s = time.time() - before
        await until(lambda: events(cluster.bus, Topic.ACCOUNTS))
    async with serving() as cluster:

        async def idle_again():
            return (await use_of(cluster, "rests") or {}).get("idle_seconds")

        assert await until(idle_again) >= idle_s > 0
        (tmp_path / "p.csv").write_text("model,price\nTest GPU,3600\n")
        text = await command(f"report --from 1h --by label:team --prices {tmp_path}/p.csv -o csv")
        rests, works = csv.DictReader(text.splitlines())
        assert (rests["label:team"], works["label:team"], works["complete"]) == (
            "'000",
            "'007",
            "no",
        )
        assert float(rests["used_gpu_hours"]) == 0 < float(works["used_gpu_hours"])
        assert 0 < float(works["cost"]) <= held_s / 2
        found = await command.json("report --from 1h --timezone Asia/Kolkata")
        assert [each["reason"] for each in found["unknown"]] == ["no-records", "not-watched"]
        assert (found["from"][-6:], found["items"][0]["namespace"]) == ("+05:30", "default")
        assert "the accounts have no records of it" in await command.words("report --month last")

        async def holders(at):
            found = await command.json(f"history --node a --gpu 0 --at {at}")
            return [each["pod"] for each in found["items"]]

        assert await holders(both) == ["default/rests", "default/works"]
        assert await holders("now") == ["default/rests"]
        assert "do not cover that time" in await command.words("history --node a --at 2d")
        earlier = await command.json(f"history --node a --gpu 0 --since yesterday --until {both}")
        assert {each["kind"] for each in earlier["items"]} == {"bound", "started"}
        assert "has no GPU 3" in await command("history --node a --gpu 3", 2)
        assert "is not before --to" in await command("report --from 1h --to 2h", 2)


@pytest.fixture
async def other_teams(api):
    names = "fills-the-card", "modest"
    for name in names:
        await api.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    yield names
    for name in names:
        await api.call("DELETE", f"/api/v1/namespaces/{name}/pods", {"gracePeriodSeconds": 0})


async def test_the_team_that_had_used_more_goes_second_after_a_restart(
    serving, command, other_teams
):
    third, modest = other_teams

    async def offer(namespace):
        manifest = pod(gpu=1, mem=10000, spec={"schedulerName": "gpubus"}) | {
            "metadata": {"name": "p"}
        }
        path = f"/api/v1/namespaces/{namespace}/pods"
        created = json.loads(await cluster.api.call("POST", path, manifest))
        return created, (await cluster.verb("filter", args(created, "a")))["NodeNames"]

    async def order_is(*namespaces):
        items = json.loads((await cluster.http("/v1/queue"))[1])["items"]
        return tuple(item["namespace"] for item in items) == namespaces

    async def days():
        by = "--by team,user,job,day --timezone +05:30"
        items = (await command.json(f"report --from 1h {by}"))["items"]
        return items if sum(item["gpu_hours"] for item in items) > 0.5 / 3600 else None

    async with serving() as cluster:
        await schedule(cluster, "used", 0)
        used = (await until(days))[-1]
        assert (used["team"], used["job"]) == ("default", "default/used")
        await cluster.delete("used", gracePeriodSeconds=0)
        await cluster.until_booked("a", [0])
    async with serving() as cluster:
        filler, passed = await offer(third)
        assert passed
        assert not (await cluster.verb("bind", binding(filler, "a") | {"PodNamespace": third}))["Error"]  # fmt: skip
        for namespace in ("default", modest):  # By age and by name, default would be first.
            assert not (await offer(namespace))[1]
        await until(lambda: order_is(modest, "default"))


async def bill(command, until=""):
    found = await command.json(f"report --from 1h --by pod {until and '--to ' + until}")
    return {item["pod"].removeprefix("default/"): item["gpu_hours"] for item in found["items"]}


async def test_pods_that_end_unseen_are_billed_from_the_list(serving, command, plane, tmp_path):
    async def succeeded(name):
        return (await cluster.pod(name))["status"]["phase"] == "Succeeded"

    async def true_hours(name):
        status = (await cluster.pod(name))["status"]
        bound = next(each for each in status["conditions"] if each["type"] == "PodScheduled")
        ended = status["containerStatuses"][0]["state"]["terminated"]["finishedAt"]
        return pytest.approx(
            (seconds(ended) - seconds(bound["lastTransitionTime"])) / 2 / 3600, abs=0.6 / 3600
        )

    async def refuse_lists(request, forward):
        if request.path == "/api/v1/pods":
            return web.json_response({"message": "not now"}, status=500)
        return await forward()

    async def billed():
        return (await bill(command)).get("in-a-break") == await true_hours("in-a-break")

    async with proxied_api(plane, tmp_path) as proxy, serving(proxy.kubeconfig) as cluster:
        await until(lambda: events(cluster.bus, Topic.ACCOUNTS))
        proxy.intercept = refuse_lists
        proxy.cut_streams()
        await schedule(cluster, "in-a-break", 0, seconds=2)
        await until(lambda: succeeded("in-a-break"))
        proxy.intercept = None
        await until(billed)
        await schedule(cluster, "while-down", 0, seconds=3)
    await until(lambda: succeeded("while-down"))
    want = {name: await true_hours(name) for name in ("in-a-break", "while-down")}
    async with serving():
        assert await bill(command) == want


async def test_a_lost_topic_is_noticed_and_a_backup_restores_it(
    serving, command, kafka_settings, admin, tmp_path
):
    async def lost():
        found = json.loads(await command("doctor -o json", 1, printing=True))["items"]
        return [each for each in found if each["check"] == "accounts"]

    async def witnessed(after):
        with contextlib.suppress(ApiError):
            found = json.loads(await cluster.api.call("GET", WITNESS))["data"]
            return topic in found and json.loads(found[topic])["last_end"] >= after

    async def an_end_is_stored():
        records = await events(cluster.bus, Topic.ACCOUNTS)
        return any(each.get("ended") for record in records for each in record.get("tenures", ()))

    async def lose():
        await admin.delete_topics([topic])
        (finding,) = await until(lost)
        assert "UTC were lost" in finding["text"]
        assert "gpubus accounts import FILE" in finding["cure"]

    topic, file = kafka_settings.topic_name(Topic.ACCOUNTS), tmp_path / "accounts.gz"
    async with serving() as cluster:
        await schedule(cluster, "stays", 0)
        await schedule(cluster, "goes", 0)
        await until(lambda: use_of(cluster, "goes"))
        deleted_at = time.time()
        await cluster.delete("goes", gracePeriodSeconds=0)
        # Until then the server holds the end itself, and a lost topic would not lose it.
        await until(an_end_is_stored)
        await until(lambda: witnessed(deleted_at))
        assert await lost() == []
        then = datetime.now(UTC).isoformat()
        before = await bill(command, then)
        assert before.keys() == {"stays", "goes"}
        assert "Exported" in await command(f"accounts export {file}")

        await lose()
        assert "goes" not in await bill(command, then)
        assert "Imported the accounts from" in await command(f"accounts import {file}")
        assert (await bill(command, then), await lost()) == (before, [])
        assert (await bill(command))["stays"] > before["stays"]
        assert "Nothing to import" in await command(f"accounts import {file}")

        await lose()
        for headers in ({"Origin": "http://localhost:3000", "Content-Type": "application/json"}, {"Content-Type": "text/plain"}):  # fmt: skip
            for route in ("import", "filled", "accept-loss"):
                status, text = await cluster.http(f"/v1/accounts/{route}", {}, headers=headers)
                assert (status, "no web page" in text) == (400, True)
        assert "Accepted the loss from" in await command("accounts accept-loss")
        assert await lost() == []


async def test_scheduling_goes_on_where_the_accounts_topic_is_forbidden(
    serving, kafka_settings, admin, command
):
    async def rule(kind, name, operation, permission):
        request = CreateAclsRequest(kind, name, LITERAL, "User:*", "*", operation, permission)
        assert (await admin._send_request(request)).creation_responses[0][0] == 0

    async def problem():
        return json.loads((await cluster.http("/v1/status"))[1])["accounts_problem"]

    # Topics that have no rule, as every other test's, may still be created.
    await rule(CLUSTER, "kafka-cluster", ALL, ALLOW)
    await rule(CLUSTER, "kafka-cluster", CREATE, DENY)
    await rule(TOPIC, kafka_settings.topic_name(Topic.ACCOUNTS), ALL, DENY)
    async with serving() as cluster:
        await schedule(cluster, "rests", 0)
        assert "this user's rights on the topic" in await until(problem)
        await until(lambda: cluster.metric("accounts_failing"))
        assert (await until(lambda: use_of(cluster, "rests")))["peak_mib"] == 2000
        assert "accounts" in await command("report", 2)
        assert "bound" in {each["kind"] for each in await events(cluster.bus, Topic.DECISIONS)}


@pytest.mark.parametrize(
    ("config", "cure"),
    [({"retention.ms": "604800000"}, "7 days, not 400"), ({"retention.bytes": "9"}, "bytes=-1")],
)
async def test_a_topic_that_would_drop_accounts_is_noticed(kafka_settings, admin, config, cure):
    await ensure_topics(kafka_settings, [Topic.ACCOUNTS])
    await check_accounts_topic(kafka_settings)
    name, configs = kafka_settings.topic_name(Topic.ACCOUNTS), initial_config(Topic.ACCOUNTS)
    await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, name, configs | config)])

    async def refusal():
        try:
            await check_accounts_topic(kafka_settings)
        except UsageError as error:
            return str(error)

    assert cure in await until(refusal)
