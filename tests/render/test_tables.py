"""Booked beside used, the layout of tables, and `--watch`."""

import asyncio
import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from gpubus.cli.output import Report
from gpubus.cli.watching import watch
from gpubus.client.scope import Scope
from gpubus.render.grid import Grid, Page
from gpubus.render.nodes import draw_details, draw_nodes
from gpubus.render.pods import draw_pods
from pipeline.errors import GpubusError
from tests.support.lists import list_nodes, list_pods
from tests.support.manifests import pod
from tests.support.matrices import MACHINES
from tests.support.usage import sample
from tests.support.world import World, card

LONG = "ip-10-0-112-34.eu-west-1.compute.internal"


def console(*, terminal=False, height=25):
    options = {"force_terminal": terminal, "width": 80, "height": height}
    return Console(file=io.StringIO(), _environ={"TERM": "xterm"}, **options)


def drawn(draw, *content, **options):
    page = Page(console())
    draw(page, *content, **options)
    return [" ".join(line.text.split()) for line in page.text()]


def running(*cards, mode="share", **pods):
    world = World()
    world.add_node("a", *cards, mode=mode)
    for name, limits in pods.items():
        world.schedule(pod(name, **limits))
        world.update(name, status={"phase": "Running", "startTime": "now"})
    return world


def top_pod(world):
    return drawn(draw_pods, list_pods(world.view).items, Scope("default"), in_order=False)[1:]


def test_idle_shares_come_first_and_unknown_use_is_not_zero():
    world = running(1000, busy={"mem": 500}, idle={"mem": 300}, over={"mem": 100})
    unknown = top_pod(world)
    assert unknown[0] == "busy a 0 500Mi ? ? ?"
    assert unknown[-1] == "Booked: 900 MiB. The use of 3 pod(s) is not known."
    sample(world, busy=450, over=150)
    assert top_pod(world) == [
        "idle a 0 300Mi 0Mi 300Mi 0%",
        "busy a 0 500Mi 450Mi 50Mi ?",
        "over a 0 100Mi 150Mi 0Mi ?",
        "",
        "Booked: 900 MiB. Used: 600 MiB. Idle: 350 MiB.",
    ]
    details = drawn(draw_details, list_nodes(world.view).items, list_pods(world.view).items)
    assert details[2:4] == ["0 Tesla T4 ok 900/1000 600 0% ?", "default/busy 500 450 0% ?"]
    sample(world, busy=450, attributed=False)
    assert top_pod(world) == unknown
    sample(world, busy=450)
    world.wait(10)
    assert top_pod(world) == unknown


def test_details_show_links_where_they_are_known():
    def details(world):
        return drawn(draw_details, list_nodes(world.view).items, [])

    linked = details(running(*(card(100, links=each) for each in MACHINES["DGX-1"])))
    assert linked[10:12] == ["GPU NUMA LINKS", "0 0 NV1 to 1-2; NV2 to 3-4; SYS to 5-7"]
    assert "GPU NUMA LINKS" not in details(running(100, 100))


def test_use_of_a_card_that_was_not_booked_is_shown():
    world = running(100, 1000, p={"mem": 500})
    sample(world, p=40)
    gpus = list_pods(world.view).items[0].gpus
    assert [(g.index, g.booked_mib, g.used_mib) for g in gpus] == [(0, 0, 40), (1, 500, None)]


def test_a_booking_outlives_its_card():
    world = running(100, p={"mem": 50})
    world.agents["a"].cards = []
    world.tick(*world.agents["a"].everything())
    assert top_pod(world)[0] == "p a 0 50Mi ? ? ?"


def test_the_kubelets_choice_of_cards_is_shown_once_it_is_known():
    world = running(100, 100, mode="observe", p={"gpu": 2})
    assert top_pod(world)[0] == "p a ? ? ? ? ?"
    world.agents["a"].given = {"p": ("a-0", "a-1")}
    world.tick(world.agents["a"].pod_resources())
    assert top_pod(world)[0] == "p a 0-1 200Mi ? ? ?"


def test_a_large_cluster_gets_a_line_a_node():
    world = World()
    for number in range(30):
        world.add_node(f"n{number:02}", *[100] * 8)
    world.wait(10)
    lines = drawn(draw_nodes, list_nodes(world.view).items, [])
    assert lines[1] == "n00 silent Tesla T4 0/8 0/800 ? -"
    assert (len(lines), lines[-3]) == (55, "... and 10 more, which -d shows.")


@pytest.mark.parametrize("terminal", [True, False])
def test_names_stay_whole_and_text_stays_text(terminal):
    grid = Grid("NODE", "POD", "REASON")
    grid.add(LONG, "namespace/" + "p" * 30, "[red]x[/red] \x1b[2J 日本語 " + "and so on " * 9)
    page = Page(screen := console(terminal=terminal))
    page.table(grid)
    page.print()
    text = screen.file.getvalue()
    assert all(part in text for part in (LONG, "p" * 30, r"[red]x[/red] \x1b[2J"))
    if terminal:
        assert max(cell_len(line.text) for line in page.lines) <= 80
    else:
        assert ("\x1b" in text, len(text.splitlines())) == (False, 2)


async def watched(states, output, screen):
    remaining = iter(states)

    async def read():
        state = next(remaining, asyncio.CancelledError())
        if isinstance(state, BaseException):
            raise state
        return Report(state, lambda page: [page.say(f"row {n}") for n in range(state["rows"])])

    with pytest.raises(asyncio.CancelledError):
        await watch(read, output, 0, screen)
    return screen.file.getvalue()


DOWN = GpubusError("no answer")
STATES = [{"rows": 1, "age": "1s"}, {"rows": 1, "age": "2s"}, DOWN, DOWN, {"rows": 2, "age": "5s"}]


async def test_a_watch_in_a_pipe_prints_only_changes(capsys):
    assert await watched(STATES, "table", console()) == "row 0\n\nrow 0\nrow 1\n\n"
    assert capsys.readouterr().err == "gpubus: no answer\n"
    await watched(STATES, "json", console())
    assert capsys.readouterr().out == '{"rows":1,"age":"1s"}\n{"rows":2,"age":"5s"}\n'
    with pytest.raises(GpubusError):
        await watched([DOWN], "table", console())


async def test_a_watch_on_a_terminal_redraws_what_fits():
    text = await watched(
        [{"rows": 1}, DOWN, {"rows": 9}], "table", console(terminal=True, height=8)
    )
    last = text.rpartition("\x1b[2K")[2]
    assert "gpubus: no answer" in text
    assert ("no answer" in last, "row 4" in last, "row 5" in last) == (False, True, False)
    assert "4 more line(s) do not fit" in last
