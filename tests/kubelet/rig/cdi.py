"""CDI for the fake runtime, and an operator's spec in which each card's node has its UUID."""

import json
from pathlib import Path

KIND = "example.com/gpu"
FOLDER = Path("/var/run/cdi")


def write_spec(uuids):
    devices = [{"name": uuid, "containerEdits": {"deviceNodes": [{"path": f"/dev/{uuid}"}]}} for uuid in uuids]  # fmt: skip
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "cards.json").write_text(json.dumps({"cdiVersion": "0.5.0", "kind": KIND, "devices": devices}))  # fmt: skip


def ticket_edits(names):
    """Raises KeyError for a ticket that has no spec, as a runtime would refuse it."""
    for name in names:
        kind, _, ticket = name.partition("=")
        if kind == "gpubus.io/ticket":
            try:
                spec = json.loads((FOLDER / f"gpubus.io-ticket-{ticket}.json").read_text())
            except FileNotFoundError:
                raise KeyError(name) from None
            return {device["name"]: device["containerEdits"] for device in spec["devices"]}[ticket]
    return {}
