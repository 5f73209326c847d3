"""Which faults come, in which order and beside which others. The seed alone decides that."""

import itertools
import random
from collections.abc import Iterator
from functools import partial
from signal import SIGKILL, SIGTERM

from benchmarks.chaos.faults import agents, api_server, binds, bus, cards, gangs, servers
from benchmarks.chaos.faults.scene import Fault
from benchmarks.chaos.settings import Settings
from pipeline.topics import ESSENTIAL

Round = list[list[str]]
"""Lanes, which run side by side. The faults of one lane come one after another."""

_FAILOVERS = ["stop-leader", "kill-leader"]
ROLL_BACK = "forbid-member"
"""It lasts a minute, and each failover would begin that minute again. So it comes once, alone."""


def catalogue() -> dict[str, dict[str, Fault]]:
    """The kinds of fault, by lane."""
    return {
        "servers": {
            "kill-leader": partial(servers.end_leader, SIGKILL),
            "stop-leader": partial(servers.end_leader, SIGTERM),
            "restart-leader": servers.restart_leader,
            "pause-leader": servers.pause_leader,
            "pause-leader-in-bind": binds.pause_leader_in_bind,
            "kill-leader-in-commit": gangs.kill_leader_in_commit,
            "kill-leader-in-eviction": gangs.kill_leader_in_eviction,
            "kill-standby": partial(servers.end_standby, SIGKILL),
            "stop-standby": partial(servers.end_standby, SIGTERM),
            "pause-standby": servers.pause_standby,
        },
        "wire": {
            "drop-bind-replies": binds.drop_bind_replies,
            "delay-binds": binds.delay_binds,
            "drop-commit-reply": partial(gangs.lose_first_binding, True),
            "drop-commit": partial(gangs.lose_first_binding, False),
        },
        "gangs": {ROLL_BACK: gangs.forbid_member},
        "agents": {
            "kill-agents": partial(agents.end_agents, SIGKILL),
            "stop-agents": partial(agents.end_agents, SIGTERM),
            "pause-agents": agents.pause_agents,
            "skew-clocks": agents.skew_clocks,
        },
        "cards": {"fail-card": cards.fail_card},
        "bus": {
            "kill-broker": partial(bus.end_broker, SIGKILL),
            "stop-broker": partial(bus.end_broker, SIGTERM),
            "pause-broker": bus.pause_broker,
            "recreate-topic": partial(bus.recreate_topic, list(ESSENTIAL)),
            "write-garbage": bus.write_garbage,
        },
        "api-server": {
            "kill-api-server": partial(api_server.end_api_server, SIGKILL),
            "stop-api-server": partial(api_server.end_api_server, SIGTERM),
            "pause-api-server": api_server.pause_api_server,
        },
    }


LANES = {kind: lane for lane, faults in catalogue().items() for kind in faults}
_MIXED = [kind for kind in LANES if kind != ROLL_BACK]


def plan(settings: Settings) -> list[Round]:
    """At least `settings.faults` faults, and at least one of each kind."""
    rng = random.Random(settings.seed)
    if settings.only:
        count = max(settings.faults, len(settings.only))
        return [[[kind]] for kind in itertools.islice(itertools.cycle(settings.only), count)]
    last: list[Round] = [[[ROLL_BACK]]] if settings.roll_back else []
    if settings.faults <= len(LANES):
        return [_round(rng.sample(_MIXED, len(_MIXED))), *last]
    rounds: list[Round] = []
    while sum(len(lane) for each in (*rounds, *last) for lane in each) < settings.faults:
        rounds += _deck(rng)
    return rounds + last


def _deck(rng: random.Random) -> Iterator[Round]:
    """Every kind once, in two rounds, and then two failovers with nothing else going on."""
    kinds = rng.sample(_MIXED, len(_MIXED))
    yield _round(kinds[::2])
    yield _round(kinds[1::2])
    yield _round(_FAILOVERS)


def _round(kinds: list[str]) -> Round:
    lanes = dict.fromkeys(LANES[kind] for kind in kinds)
    return [[kind for kind in kinds if LANES[kind] == lane] for lane in lanes]
