"""A job's past, as `gpubus why` and `gpubus jobs` print it."""

from collections.abc import Sequence

from consumers.api.timeline import Moment
from gpubus.render.grid import Page

_SHOWN, _NODES = 12, 3


def draw_timeline(page: Page, moments: Sequence[Moment]) -> None:
    if not moments:
        return
    page.gap()
    page.say("What has happened to it:", "bold")
    if len(moments) > _SHOWN:
        page.say(f"{len(moments) - _SHOWN} earlier step(s) are in -o json.", indent=2)
    for moment in moments[-_SHOWN:]:
        style = "yellow" if moment.what == "evicted" else ""
        page.say(f"{moment.time:%Y-%m-%d %H:%M:%S} UTC: {_words(moment)}.", style, indent=2)


def _words(moment: Moment) -> str:
    text = f"{moment.count} pod(s) {moment.what}{' again' * moment.again}"
    if moment.nodes:
        more = " and others" * (len(moment.nodes) > _NODES)
        text += f" on {', '.join(moment.nodes[:_NODES])}{more}"
    return f"{text}. {moment.reason.removesuffix('.')}" if moment.reason else text
