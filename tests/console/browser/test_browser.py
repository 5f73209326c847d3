"""The pages in Chromium, before a server whose answers the test writes."""

import re
from urllib.parse import quote

from aiohttp import web
from playwright.async_api import expect

from consumers.api.items import Listing
from consumers.explain.answers import Answer
from consumers.explain.free_model import FreeModel
from consumers.explain.standings import Standings
from gpubus.console.app import HOST
from pipeline.http import listening
from tests.console.canned import MARKUP, card, console_of, hours, node, story, team, waiting


async def test_an_update_keeps_the_readers_place_among_many_nodes(server, address, page):
    server.put(*(node(f"n{n:04}", *(card("ml") for _ in range(8))) for n in range(420)))
    server.put(node("small", card(model="T4")))
    await page.goto(address)
    await page.locator("#node-n0419").wait_for(state="attached")
    await page.locator("#model-T4 summary").click()
    await page.locator("input[name=q]").fill("half typed")
    await page.locator("#node-n0320").focus()
    await page.evaluate(
        "getSelection().selectAllChildren(document.querySelector('#node-n0320 bdi'))"
    )
    state = """new Promise(done => requestAnimationFrame(() => requestAnimationFrame(() =>
        done([scrollY, document.activeElement.id, String(getSelection())]))))"""
    before = await page.evaluate(state)
    assert before[0] > 500
    assert before[1:] == ["node-n0320", "n0320"]

    server.remove("n0319")
    server.put(node("n0319a", card()), node("small", card("ml", model="T4")))
    server.put(node("n0320", card(healthy=False, fault="Xid 79")))
    await expect(page.locator("#node-n0320 .faulty")).to_have_count(1)
    assert await page.evaluate(state) == before
    assert await page.locator("#node-n0318 + #node-n0319a + #node-n0320").count() == 1
    assert await page.locator("#model-T4:not([open]) .c0").count() == 1
    assert await page.locator("input[name=q]").input_value() == "half typed"

    await page.locator("#node-n0359").focus()  # The last of its batch, until one more comes.
    server.put(node("n0320a", card()))
    await expect(page.locator(".nodes > #node-n0359:first-child")).to_be_focused()


async def test_focus_stays_on_a_job_that_moves_in_the_queue(server, address, page):
    server.answers["queue"] = Listing([waiting(f"ml/{name}") for name in "abc"])
    await page.goto(f"{address}queue")
    await page.get_by_role("link", name="ml/c").focus()
    for order in ("cab", "bdc"):
        server.answers["queue"] = Listing([waiting(f"ml/{name}") for name in order])
        await expect(page.locator("tbody a")).to_have_text([f"ml/{name}" for name in order])
        assert await page.evaluate("document.activeElement.text") == "ml/c"


async def test_keys_reach_everything(server, address, page):
    server.put(*(node(f"n{n}", card("ml")) for n in range(7)), node("small", card(model="T4")))
    await page.goto(address)
    await page.keyboard.press("Tab")
    await expect(page.get_by_text("Skip to the content")).to_be_focused()
    await page.locator("#node-n0").focus()
    for key, name in [
        ("Right", "n1"),
        ("Down", "n4"),
        ("Down", "small"),
        ("Up", "n6"),
        ("Left", "n5"),
    ]:
        await page.keyboard.press(f"Arrow{key}")
        await expect(page.locator(f"#node-{name}")).to_be_focused()
    async with page.expect_navigation():
        await page.keyboard.press("Enter")
    await expect(page.locator("h1")).to_have_text("n5")
    async with page.expect_navigation():
        await page.keyboard.press("1")
    await page.keyboard.type("/n3\n")
    await expect(page.locator(".node")).to_have_text([re.compile("n3")])


async def test_it_says_when_it_is_out_of_date(server, tmp_path, page):
    server.answers["queue"] = Listing([waiting("ml/a")])
    async with console_of(server, tmp_path) as address:
        await page.goto(f"{address}queue")
        await expect(page.locator("#pulse.good")).to_be_visible()
        server.fail()
        await expect(page.get_by_role("alert")).to_contain_text("the server stops")
        await expect(page.locator("#pulse")).to_have_text("Out of date")
        await expect(page.get_by_role("link", name="ml/a")).to_be_visible()
    await expect(page.get_by_text("The console does not answer")).to_be_visible()


async def test_a_hidden_or_paused_tab_asks_nothing(address, page):
    await page.clock.install(time=0)
    await page.clock.pause_at(3600)
    await page.add_init_script("asked = 0; fetch = () => Promise.reject(asked += 1)")
    await page.goto(f"{address}queue")

    async def asks():
        await page.evaluate("asked = 0")
        await page.clock.run_for(10_000)
        return await page.evaluate("asked > 0")

    assert await asks()
    await page.keyboard.press("p")
    assert not await asks()
    await page.keyboard.press("p")
    assert await asks()
    await page.evaluate("Object.defineProperty(document, 'hidden', {value: true}), 0")
    assert not await asks()


async def test_names_stay_text_and_nothing_comes_from_elsewhere(server, address, page):
    server.put(node(MARKUP, card(MARKUP, model=MARKUP, cordon=MARKUP)))
    server.answers |= {
        "free": Listing([FreeModel(model=MARKUP)]),
        "queue": Listing([waiting("ml/a", user=MARKUP, team=MARKUP, reason=MARKUP)]),
        "quotas": Standings([team(MARKUP)], [MARKUP]),
        "timeline": story({"what": "evicted", "reason": MARKUP, "for_job": f"ml/{MARKUP}"}),
        "why": Answer(pod="ml/a", state="waiting", summary=MARKUP),
        "report": hours((1, MARKUP, 5)),
        "idle": (403, MARKUP),
    }
    asked, name = [], quote(MARKUP, safe="")
    page.on("request", lambda request: asked.append(request.url))
    for path in (
        "",
        f"node?name={name}",
        "teams",
        f"queue?q={name}",
        "jobs?name=ml/a",
        "idle",
        "use",
    ):
        await page.goto(address + path)
        assert MARKUP in await page.inner_text("main"), path
        assert await page.locator("main img, main script").count() == 0, path
    assert [url for url in asked if not url.startswith(address)] == []


async def test_another_site_cannot_read_it_even_with_the_address(server, address, page):
    async def site(_):
        return web.Response(text="<body>", content_type="text/html")

    app = web.Application()
    app.router.add_get("/", site)
    async with listening(app, HOST, 0) as port:
        await page.goto(f"http://{HOST}:{port}/")
        read = "url => fetch(url).then(() => 'read', () => 'refused')"
        assert await page.evaluate(read, f"{address}queue") == "refused"
        await page.set_content(
            f'<iframe src="{address}queue"></iframe><a href="{address}queue">Link</a>'
        )
        assert not server.calls
        await page.get_by_text("Link").click()
        await expect(page.locator("h1")).to_have_text("Queue")
    page.errors.clear()  # Chromium has told of the frame that it refused.
