"""What `gpubus why` prints."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from consumers.api.timeline import Moment
from consumers.explain.answers import Answer, CardVerdict, NodeVerdict, Remedy
from gpubus.render.format import ranges, short_model
from gpubus.render.grid import Grid, Page
from gpubus.render.nodes import counted
from gpubus.render.queue import draw_turn
from gpubus.render.timeline import draw_timeline
from gpubus.workloads.why import WorkloadAnswer
from pipeline.request import Ask

_NAMED = 8
_EXPLAINED = ("invalid", "gang-incomplete", "gang-waiting", "placing", "over-quota")


def draw_answer(page: Page, answer: Answer, past: Sequence[Moment] = ()) -> None:
    page.say(answer.summary, "bold")
    if answer.cause:
        page.say(f"{_capital(answer.cause)}.", "bold")
    for ask in answer.asks if answer.nodes else ():
        who = f"Container {ask.container}" if len(answer.asks) > 1 else "It"
        page.say(f"{who} asks for {_wanted(ask)}.")
    for sentence in (*answer.quota, *answer.in_the_way, *answer.notes):
        page.say(sentence, indent=2)
    if answer.queue:
        draw_turn(page, answer.queue)
    if answer.scheduler_says and not answer.nodes and answer.state not in _EXPLAINED:
        page.say(f"The scheduler last said: {answer.scheduler_says}", indent=2)
    grid = Grid("  GPU", "MODEL", "FREE MiB", "IN THE WAY", right=("FREE MiB",))
    for node in answer.nodes:
        _add_node(grid, node)
    page.table(grid)
    if others := sum(answer.other_nodes.values()):
        more = "more " if answer.nodes else ""
        page.say(f"{others} {more}node(s): {counted(answer.other_nodes)}.", indent=2)
        page.gap()
    gang = bool(answer.queue and answer.queue.gang)
    if answer.remedies:
        whom = "its gang" if gang else "it"
        page.say(f"Any one of these would start {whom}, the smallest change first:", "bold")
    elif answer.nodes and not answer.cut_short:
        page.say(
            "No small change would start it now. `gpubus plan --add-nodes FILE` tries more nodes."
        )
    for number, remedy in enumerate(answer.remedies, 1):
        page.say(f"{number}. {_sentence(remedy, gang=gang)}", indent=3)
    if answer.cut_short:
        page.say("The search for changes ran out of time, so there may be others.")
    draw_timeline(page, past)


def _wanted(ask: Ask) -> str:
    if ask.profile:
        return f"{ask.count} MIG instance(s) of {ask.profile}"
    if ask.whole:
        return f"{ask.count} whole GPU(s)"
    size = f"{ask.memory_mib} MiB" if ask.memory_mib else f"{ask.memory_percent}% of the memory"
    cores = f" and {ask.cores}% of the cores" if ask.cores else ""
    return f"{size}{cores} on {'one GPU' if ask.count == 1 else f'each of {ask.count} GPUs'}"


def _add_node(grid: Grid, node: NodeVerdict) -> None:
    def cells(card: CardVerdict) -> tuple[str, str, list[str]]:
        texts = [f"{o.container}: {o.text}" if o.container else o.text for o in card.obstacles]
        return short_model(card.model), str(card.free_mib), texts or ["-"]

    own = "; ".join(obstacle.text for obstacle in node.obstacles)
    grid.remark(f"{node.name}: {own}" if own else node.name, style="cyan")
    for alike, cards in groupby(node.gpus, cells):
        grid.add(f"  {ranges(card.index for card in cards)}", *alike)


def _sentence(remedy: Remedy, *, gang: bool) -> str:
    parts = [step.text for step in remedy.steps if step.kind != "remove"]
    if removals := [step for step in remedy.steps if step.kind == "remove"]:
        parts.append(f"remove or wait out {_some(step.pod or '' for step in removals)}")
    start = "the gang then starts, with this pod" if gang else "it then starts"
    text = f"{', and '.join(parts)}: {start} on {remedy.node}."
    if any(step.replaced for step in removals):
        text += " Scale down or suspend the workload, or it replaces a pod that is removed."
    if remedy.stops:
        text += f" That evicts {_some(remedy.stops)}."
    if remedy.stopped_cards:
        text += f" Work on {remedy.stopped_cards:g} card(s) stops."
    return _capital(text)


def _some(pods: Iterable[str]) -> str:
    """Other teams' pods may all have one name."""
    names = [f"{name} ({n})" if n > 1 else name for name, n in Counter(pods).items()]
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _capital(text: str) -> str:
    return text if text.startswith("gpubus ") else text[:1].upper() + text[1:]


def draw_workload(page: Page, answer: WorkloadAnswer) -> None:
    page.say(answer.summary, "bold")
    if answer.cause:
        page.say(f"{_capital(answer.cause)}.", "bold")
    for note in answer.notes:
        page.say(note)
    if answer.remedy:
        page.say("What to do:", "bold")
        page.say(f"1. {_capital(answer.remedy)}.", indent=3)
    past = answer.timeline or ()
    if answer.state == "gone" or any(moment.what != "queued" for moment in past):
        draw_timeline(page, past)
    for each in answer.items:
        page.gap()
        draw_answer(page, each)
