"""What the agent lets the holder offer, and the tickets that the holder gives out."""

import secrets
from typing import Any, NamedTuple

from agents.plugin.wire import wire

SLOT = "s"
"""Starts a slot's id. An agent that knows no tickets restarts a container with such an id as it
would another plugin's, so tickets outlast a roll-back. That agent's own ids are bare numbers."""
TICKET = "GPUBUS_TICKET"
"""The variable that has a container's ticket. The kubelet's checkpoint keeps it for us."""
BLANK = "t" + "-" * 31
"""Stands for the ticket in an answer. A ticket is as long, so the message stays well formed."""


class Offer(NamedTuple):
    """One resource. It reaches the holder as JSON."""

    resource: str
    socket_name: str
    counts: dict[str, int]
    """How many devices there are, by the prefix of their ids."""
    others: list[str]
    """More ids, which containers still hold."""
    answer: str | None
    """For every container, serialized and in hex. Without one, the agent is asked for each."""

    def ids(self) -> list[str]:
        """A device stands for no card, so it has the same id in every run."""
        counted = (f"{prefix}{n}" for prefix, count in self.counts.items() for n in range(count))
        return list(dict.fromkeys([*counted, *self.others]))

    def describe_answer(self) -> str:
        if self.answer is None:
            return "by the agent"
        variables = wire.Answer.FromString(bytes.fromhex(self.answer)).envs
        return "with " + " ".join(f"{each.key}={each.value}" for each in variables)


def is_retired(device_id: str) -> bool:
    """Whether it is a slot of an agent that knows no tickets.

    After a roll-back, that agent would refuse to restart a container with a ticket and such an id.
    """
    return device_id.isdecimal()


def with_new_ticket(answer: str) -> Any:
    ticket = f"t{secrets.token_hex(len(BLANK))}"[: len(BLANK)]
    return wire.Answer.FromString(bytes.fromhex(answer).replace(BLANK.encode(), ticket.encode()))
