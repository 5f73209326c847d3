"""The exchange of tickets, with a scripted kubelet and a node's files."""

import asyncio
import shutil
from pathlib import Path

import pytest
import yaml

from agents.errors import HandoverError
from agents.mps import Mps
from agents.plugin.answer import AnswerSettings
from agents.plugin.checkpoint import FILE_NAME, read_checkpoint
from agents.plugin.desk import Desk
from agents.plugin.offers import Offer, with_new_ticket
from agents.plugin.stand_in import stand_in_offer
from agents.plugin.wire import wire
from pipeline.kube.client import ApiError
from tests.agents.test_delivery import BY_DEFAULT, CONTROL, LEGACY, RUNC, machine  # noqa: F401
from tests.agents.test_handover import booked
from tests.support.manifests import container, pod

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"


@pytest.fixture(name="on")
def _on(machine):  # noqa: F811
    return machine


@pytest.fixture
async def node(on):
    assert await on.run() is None
    return on.node


def share(node, name, mib):
    return booked(pod(name, gpu=1, mem=mib), main=(node.cards[0].uuid, mib, 0))


def paths(edits):
    return [each["path"] for each in edits["deviceNodes"]]


async def test_pods_that_start_together_are_checked_one_by_one_and_the_loser_is_reported(node):
    for name in "abc":
        await node.admit(share(node, name, 7000))
    node.before_list, plugin = lambda: asyncio.sleep(0), node.plugin
    starts = await asyncio.gather(*(node.start(n, plugin) for n in range(3)), return_exceptions=True)  # fmt: skip
    (loser,) = [n for n, each in enumerate(starts) if isinstance(each, HandoverError)]
    (refused,) = plugin.refused()
    assert (refused.uid, "over-booked" in refused.cause) == ("abc"[loser], True)
    assert len(list(node.folder.glob("run/cdi/*ticket*"))) == 2
    node.pods[loser - 1]["status"]["phase"] = "Succeeded"
    await node.start(loser, plugin)
    assert plugin.refused() == ()


async def test_containers_with_the_same_slot_each_get_their_own(node):
    uuid, first = node.cards[0].uuid, container("init", gpu=1, mem=9000)
    await node.admit(booked(pod(init=[first], gpu=1, mem=1), init=(uuid, 9000, 0), main=(uuid, 1, 0)))  # fmt: skip
    node.entries[1]["DeviceIDs"] = node.entries[0]["DeviceIDs"]
    node.save()
    assert [(await node.start(n))["env"]["GPUBUS_CONTAINER"] for n in (0, 1)] == ["p/init", "p/main"]  # fmt: skip


def api_server_down():
    raise ApiError("the API server answered 503")


async def test_a_restart_gets_the_first_answer_whatever_is_edited_deleted_or_down(node):
    await node.admit(manifest := share(node, "p", 1000))
    first = await node.start()
    booked(manifest, main=("another", 9000, 0))
    shutil.rmtree(node.folder / "run/cdi")
    node.before_list = api_server_down
    assert await node.start() == first


async def test_a_pod_only_waits_while_its_booking_or_the_cards_cannot_be_read(node):
    await node.admit(share(node, "p", 1000))
    cards, plugin = node.cards, node.plugin
    node.before_list = api_server_down
    with pytest.raises(HandoverError, match="once the API server answers"):
        await node.start(0, plugin)
    node.before_list, node.cards = lambda: None, []
    with pytest.raises(HandoverError, match="cannot read the node's cards"):
        await node.start(0, plugin)
    assert plugin.refused() == ()
    node.cards = cards
    await node.start(0, plugin)


async def test_a_running_pod_keeps_its_room_when_the_state_folder_is_lost(node):
    await node.admit(running := share(node, "running", 9000))
    first = await node.start()
    running["status"]["phase"] = "Running"
    shutil.rmtree(node.folder / "tickets")
    await node.admit(share(node, "late", 9000))
    with pytest.raises(HandoverError, match="over-booked"):
        await node.start()
    assert await node.start(0) == first


async def test_no_spec_is_written_while_a_check_or_a_guard_holds_the_container(node):
    async def guard(start):
        raise HandoverError(f"{start.pod_uid}/{start.container} needs {start.shares[0].memory_mib}")

    node.guards, node.settings = [guard], AnswerSettings(mps=Mps(node.folder, "false"))
    await node.admit(share(node, "p", 1000))
    with pytest.raises(HandoverError, match="MPS daemon is down"):
        await node.start()
    node.settings = AnswerSettings()
    await node.admit(share(node, "q", 2000))
    with pytest.raises(HandoverError, match="q/main needs 2000"):
        await node.start()
    assert list(node.folder.glob("run/cdi/*ticket*")) == []


async def test_a_stopping_agent_also_finishes_a_hand_over_that_was_cut_short(node):
    async def cut(start):
        raise HandoverError("not yet")

    node.guards = [cut]
    await node.admit(share(node, "p", 1000))
    with pytest.raises(HandoverError, match="not yet"):
        await node.start()
    node.guards = []
    await node.admit(share(node, "not-begun", 1000))
    await node.plugin.serve_the_waiting()
    assert len(list(node.folder.glob("run/cdi/*ticket*"))) == 2


async def test_a_ticket_that_the_runtime_would_now_drop_is_refused(on, node):
    await node.admit(share(node, "p", 1000))
    await on.run("containerd", "1.7.24", BY_DEFAULT, "/run/k0s/containerd.sock")
    plugin = node.plugin
    with pytest.raises(HandoverError, match="would get no GPU"):
        await node.start(0, plugin)
    assert [each.uid for each in plugin.refused()] == ["p"]


async def test_what_the_kubelet_has_forgotten_is_removed(node):
    for name, mib in {"gone": 1000, "stays": 1000, "refused": 16000}.items():
        await node.admit(share(node, name, mib))
    plugin = node.plugin
    for position in range(3):
        await asyncio.gather(node.start(position, plugin), return_exceptions=True)
    assert [each.uid for each in plugin.refused()] == ["refused"]
    node.entries = node.entries[1:2]
    node.save()
    await plugin.tidy()
    ticket = read_checkpoint(node.folder)[0].ticket
    left = [*node.folder.glob("run/cdi/*ticket*"), *node.folder.glob("tickets/*")]
    assert [file.name for file in left] == [f"gpubus.io-ticket-{ticket}.json", f"{ticket}.json"]
    assert plugin.refused() == ()


async def test_an_operators_spec_is_copied_with_fields_that_we_do_not_know(on):
    edits = {"deviceNodes": [{"path": "/dev/nvidia1"}], "additionalGids": [44]}
    spec = {"cdiVersion": "0.7.0", "kind": "a.io/gpu", "devices": [{"name": on.plain.uuid, "containerEdits": edits}]}  # fmt: skip
    on.write("/etc/cdi/broken.yaml", "{")
    await on.run(cdi_kind="a.io/gpu")
    with pytest.raises(HandoverError, match=r"no CDI spec .* has a\.io/gpu=GPU"):
        await on.share()
    on.write("/etc/cdi/a.yaml", yaml.safe_dump(spec))
    assert (await on.start()).items() >= edits.items()


@pytest.mark.parametrize(("release", "by_ticket"), [("2.0.4", True), ("1.7.24", False)])
async def test_with_no_toolkit_a_ticket_needs_cdi(on, release, by_ticket):
    on.write("/driver/lib64/libcuda.so.1")
    assert await on.run("containerd", release, RUNC, driver_root="/driver") is None
    assert (await on.share())["GPUBUS_HANDOVER"] == "mounts"
    given, direct = await on.start(), [each.container_path for each in on.node.answers[0].devices]
    assert (paths(given) if by_ticket else direct) == [*CONTROL, "/dev/nvidia1"]


async def test_nvidias_legacy_mode_gets_no_ticket_and_the_log_says_so(on, caplog):
    on.write(*LEGACY)
    assert await on.run("containerd", "1.7.24", BY_DEFAULT) is None
    assert (await on.share())["NVIDIA_VISIBLE_DEVICES"] == on.plain.uuid
    assert "a crash of the agent would fail pods" in caplog.text


async def test_gpushares_units_alone_are_refused_unless_its_own_plugin_gave_them(node):
    ours = with_new_ticket(stand_in_offer(node.cards, "GiB").answer)
    await node.admit(share(node, "both", 1000))
    for uid, answer in {"both": ours, "inherited": wire.Answer(), "bare": ours}.items():
        node.store(uid, "main", [uid], answer, "aliyun.com/gpu-mem")
    plugin = node.plugin
    for uid in ("both", "inherited"):
        await plugin.require_slot([uid])
    with pytest.raises(HandoverError, match="would get no card"):
        await plugin.require_slot(["bare"])
    await plugin.tidy()
    assert [each.uid for each in plugin.refused()] == ["bare"]


async def test_a_stored_ticket_opens(node):
    node.store("p", "main", ["s0"], with_new_ticket(node.plugin.blank_ticket()))
    (node.folder / "tickets").mkdir()
    shutil.copy(FIXTURES / "ticket.json", node.folder / f"tickets/{read_checkpoint(node.folder)[0].ticket}.json")  # fmt: skip
    given = await node.start()
    assert (paths(given), given["mounts"][-1]["hostPath"]) == ([*CONTROL, "/dev/nvidia1"], "/run/gpubus/mps/pipe")  # fmt: skip


async def test_a_container_that_7810f79_served_restarts_and_keeps_its_room_and_its_slot(node):
    shutil.copy(FIXTURES / "checkpoint-7810f79.json", node.folder / FILE_NAME)
    (node.folder / "run/cdi/gpubus.io-gpu.json").unlink()
    await node.start()
    assert node.cards[0].uuid in (node.folder / "run/cdi/gpubus.io-gpu.json").read_text()
    await (plugin := node.plugin).tidy()
    (offer,) = (await Desk(plugin, 2).ask("offers", {"known": None, "watched": False}))["offers"]
    assert Offer(*offer).ids() == ["s0", "s1", "s2", "s3", "0"]
    node.entries = yaml.safe_load((node.folder / FILE_NAME).read_text())["Data"]["PodDeviceEntries"]
    node.add(pod("p", gpu=1), phase="Running", startTime="now")
    await node.admit(share(node, "late", 16000))
    with pytest.raises(HandoverError, match="17024 of"):
        await node.start()
