"""The causes that an agent writes in a card's `fault`, and which of them are damage."""

FATAL_XIDS = frozenset({48, 62, 64, 74, 79, 95, 119, 120, 140, 143})
"""Damaged memory, a broken link or halted firmware: the card needs a reset, or replacing."""

NOT_RESPONDING = "not responding"
ECC = "uncorrectable ECC error"
REMAPPING_FAILED = "row remapping failed"
FORGOTTEN = "stored faults were unreadable"
SEPARATOR = ", "


def xid(code: int) -> str:
    return f"Xid {code}"


_DAMAGE = frozenset({ECC, REMAPPING_FAILED, *map(xid, FATAL_XIDS)})


def needs_repair(fault: str | None) -> bool:
    """The driver has reported damage. A cause that a newer agent has added does not count."""
    return fault is not None and not _DAMAGE.isdisjoint(fault.split(SEPARATOR))
