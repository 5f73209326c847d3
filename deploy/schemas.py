"""The topics' JSON Schemas. `python -m deploy.schemas` writes them to schemas/."""

import json
from pathlib import Path

import msgspec

from pipeline import events
from pipeline.accounts import AccountRecord
from pipeline.topics import Topic

FOLDER = Path(__file__).parent.parent / "schemas"
RECORDS: dict[Topic, type[msgspec.Struct]] = {
    Topic.GPUS: events.GpuSnapshot,
    Topic.POD_RESOURCES: events.PodResourcesSnapshot,
    Topic.HEARTBEATS: events.Heartbeat,
    Topic.USAGE: events.UsageSnapshot,
    Topic.DECISIONS: events.Decision,
    Topic.ACCOUNTS: AccountRecord,
}


def files() -> dict[str, str]:
    return {f"{topic}.json": _schema(topic) for topic in Topic}


def _schema(topic: Topic) -> str:
    head = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"The value of a record in gpubus.{topic}",
    }
    return json.dumps(head | msgspec.json.schema(RECORDS[topic]), indent=2) + "\n"


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
        print(FOLDER / name)
