"""Backups, through the server's routes, and the witness of a loss."""

import contextlib
import gzip
import itertools
import json
import types
from pathlib import Path

import pytest
from aiohttp import web

from consumers.accounting.witness import Note, Witness
from consumers.api import backup as routes
from consumers.api.accounts import Accountant
from consumers.api.throttle import in_turn
from gpubus.client import backup
from gpubus.client.server import ServerClient
from gpubus.local.process import HOST, free_port
from pipeline.accounts import KEY
from pipeline.errors import GpubusError, UsageError
from pipeline.events import decode
from pipeline.http import listening
from pipeline.kube.client import ApiError
from pipeline.topics import Topic
from tests.accounting.conftest import EPOCH
from tests.support.servers import background, until

HOUR = 3600
FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"


class OneConfigMap:
    """Stands for the API server, which test_live.py has for real."""

    stored = None

    async def call(self, method, path, body=None):
        if method != "GET":
            self.stored = body
        if self.stored is None:
            raise ApiError("not found", 404)
        return json.dumps(self.stored)


@pytest.fixture
async def site(rig, leader, tmp_path):
    api, port = OneConfigMap(), free_port()
    witness = Witness(api, rig.bus, "gpubus", "accounts", rig.clock)
    accountant = Accountant(leader.world.view, rig.bus, leader.books, leader.keeper.restored)
    backups, app = routes.Backups(accountant, rig.bus, leader.books), web.Application()
    app.router.add_get("/v1/accounts/export", backups.export)
    app.router.add_get("/v1/accounts/coverage", in_turn(backups.coverage))
    app.router.add_post("/v1/accounts/import", in_turn(backups.store_piece))
    app.router.add_post("/v1/accounts/filled", in_turn(lambda call: routes.fill(witness, call)))
    client, names = ServerClient(f"http://{HOST}:{port}"), itertools.count()

    async def export():
        await backup.export(client, path := tmp_path / f"{next(names)}.gz")
        return path

    async def restore(path):
        with backup.opened(path) as (file, contents):
            return (await backup.restore(client, file, contents))[0]

    async def work(hours):
        """Each hour one pod runs for half an hour, and each day one for the day."""
        for _ in range(hours):
            number = int(rig.now // HOUR)
            rig.run(f"short/s{number}", mem=4000, labels={"team": f"t{number % 2}"})
            if number % 24 == 0:
                rig.run(f"long/l{number}", mem=2000)
            rig.now += HOUR / 2
            rig.end(f"s{number}")
            await leader.round()
            rig.now += HOUR / 2
            if number % 24 == 23:
                rig.end(f"l{number - 23}")
            await leader.round()

    async def witnessed():
        def note():
            return api.stored and decode(api.stored["data"]["accounts"], Note)

        async with background(witness.run()):
            await until(lambda: note() and note().until == round(rig.clock(), 3), every=0.01)

    async def lose(kept=slice(0)):
        rig.bus.keep_accounts(kept)
        await leader.round(reset=True)

    async def lost():
        return [
            ((e.since - EPOCH) / HOUR, (e.until - EPOCH) / HOUR) for e in await witness.losses()
        ]

    async with listening(app, HOST, port):
        yield types.SimpleNamespace(**locals())


async def bills(rig):
    rig.now += 0.001
    spans = [
        (0, 30 * HOUR),
        (0.25 * HOUR, 2 * HOUR),
        (5 * HOUR, 13.2 * HOUR),
        (21 * HOUR, 25 * HOUR),
    ]
    by = ("pod", "label:team")
    return [(await rig.hours(*span, by=by), await rig.unknown(*span, by=by)) for span in spans]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
async def test_overlapping_backups_restore_the_bills_in_any_order(rig, site, order, monkeypatch):
    monkeypatch.setattr(backup, "_PIECE_BYTES", 2000)
    files = []
    for hours in (4, 6):
        await site.work(hours)
        files.append(await site.export())
    await site.lose()
    await site.work(10)
    files.append(await site.export())
    await site.lose()
    await site.work(10)
    assert await rig.hours(0, 30 * HOUR) == {"long": 3.75, "short": 1.25}
    for number in order:
        await site.restore(files[number])
    assert await rig.hours(0, 30 * HOUR) == {"long": 3.75, "short": 3.75}
    assert await rig.hours(5 * HOUR, 13.25 * HOUR) == {"long": 1.0312, "short": 1.0625}
    assert await rig.unknown(0, 30 * HOUR) == []

    before, stored = await bills(rig), len(rig.bus.accounts)
    assert [await site.restore(file) for file in files] == [[], [], []]
    assert (await bills(rig), len(rig.bus.accounts)) == (before, stored)

    everything = await site.export()  # It has what was imported, too.
    await site.lose()
    await site.restore(everything)
    assert await bills(rig) == before


async def test_pods_that_ran_between_the_backup_and_the_loss_are_billed_once(rig, site):
    await site.work(4)
    file = await site.export()
    await site.work(4)
    await site.lose()
    await site.work(2)
    await site.restore(file)
    assert await rig.hours() == {"long": 1.25, "short": 0.75}
    assert await rig.unknown() == [(4 * HOUR, 8 * HOUR, "not-watched")]


async def test_an_interrupted_import_counts_for_nothing_and_can_be_repeated(rig, site, monkeypatch):
    monkeypatch.setattr(backup, "_PIECE_BYTES", 500)
    await site.work(6)
    file, whole = await site.export(), await rig.hours(0, 6 * HOUR)
    await site.lose()
    lacking, stored, publish = await rig.hours(), len(rig.bus.accounts), rig.bus.publish

    async def fail_soon(*record):
        rig.bus.down = len(rig.bus.accounts) == stored + 3
        await publish(*record)

    with monkeypatch.context() as patch:
        patch.setattr(rig.bus, "publish", fail_soon)
        with pytest.raises(GpubusError, match="the bus is down"):
            await site.restore(file)
    rig.bus.down = False
    assert await rig.hours() == lacking != whole
    await site.restore(file)
    assert await rig.hours(0, 6 * HOUR) == whole


async def test_a_file_that_is_not_a_whole_backup_is_refused_first(rig, site, tmp_path):
    await site.work(3)
    packed = (await site.export()).read_bytes()
    lines = gzip.decompress(packed).splitlines(keepends=True)
    await site.lose()
    stored, path = len(rig.bus.accounts), tmp_path / "bad"
    for content, cause in [
        (b"", "is no backup"),
        (b"namespace,gpu_hours\n", "is no backup"),
        (gzip.compress(b"[" * 10**7), "is no backup"),
        (b'{"format":"gpubus-accounts","version":2}\n', "has version 2"),
        (packed[:-3], "no whole backup"),
        (packed[:-8] + b"\0" * 8, "no whole backup"),
        (packed + packed, "other lines"),
        (b"".join(lines[:-1]), "cut short"),
        (b"".join(lines[:2] + lines[3:]), "other lines"),
        (b"".join(lines).replace(b'"start":', b'"start":-'), "is no account"),
    ]:
        path.write_bytes(content)
        with pytest.raises(UsageError, match=cause):
            await site.restore(path)
    assert len(rig.bus.accounts) == stored
    path.write_bytes(b"".join(lines).replace(b"\n", b"\r\n"))
    assert await site.restore(path)


async def test_an_export_that_fails_leaves_the_old_file(rig, site, tmp_path, monkeypatch):
    await site.work(2)
    before = (file := await site.export()).read_bytes()
    exported = routes.exported

    async def cut_short(*arguments):
        async with contextlib.aclosing(exported(*arguments)) as lines:
            for _ in range(3):
                yield await anext(lines)
        raise GpubusError("the bus is down")

    monkeypatch.setattr(routes, "exported", cut_short)
    with pytest.raises(GpubusError):
        await backup.export(site.client, file)
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (before, [file])


async def test_version_1_of_the_file_is_read_as_it_was_meant(rig, site):
    await site.restore(FIXTURES / "accounts-backup.jsonl")
    assert await rig.hours(-1e7, 0, by=("pod",)) == {"research/notebook": 0.5, "web/embed": 1}


def test_version_1_of_the_witness_opens_whole():
    note = decode((FIXTURES / "accounts-witness.json").read_bytes(), Note)
    assert (note.head, note.lost[0].since) == (1793577600.0, 1793491200.0)


async def test_a_loss_is_named_until_it_is_filled_or_accepted(rig, site):
    await site.work(4)
    await site.witnessed()
    early = await site.export()
    await site.work(4)
    late = await site.export()
    await site.witnessed()
    rig.now += HOUR  # No pod ends after the last backup.
    await site.leader.round()
    assert await site.lost() == []
    await site.lose()
    assert await site.lost() == [(0, 9)]
    await site.restore(early)
    assert await site.lost() == [(4, 9)]
    await site.restore(late)
    assert await site.lost() == []
    await site.work(1)
    await site.lose()
    assert await site.lost() == [(0, 10)]
    assert len(await site.witness.accept()) == 1
    assert await site.lost() == []


@pytest.mark.parametrize(("kept", "lost"), [(slice(5, None), (0, 2)), (slice(5), (2, 4))])
async def test_the_loss_of_either_end_of_the_topic_is_noticed(rig, site, kept, lost):
    await site.work(4)
    await site.witnessed()
    rig.bus.keep_accounts(kept)
    await site.witness.check()
    assert await site.lost() == [lost]


async def test_records_that_expire_are_not_lost(rig, site):
    await site.work(4)
    await site.witnessed()
    rig.now += 401 * 24 * HOUR
    rig.bus.keep_accounts(slice(5, None))
    assert await site.lost() == []


async def test_version_1_of_an_import_on_the_topic_is_read_as_it_was_meant(rig):
    await rig.bus.publish(Topic.ACCOUNTS, KEY, (FIXTURES / "accounts-imported.json").read_bytes())
    assert await rig.hours(-1e7, 0) == {"web": 1}
