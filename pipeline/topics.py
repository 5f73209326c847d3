"""The topics, and the Kafka settings that each needs."""

from enum import StrEnum


class Topic(StrEnum):
    """A topic's name after the prefix."""

    GPUS = "gpus"
    POD_RESOURCES = "pod-resources"
    HEARTBEATS = "heartbeats"
    USAGE = "usage"
    DECISIONS = "decisions"
    ACCOUNTS = "accounts"

    @property
    def compacted(self) -> bool:
        return self in COMPACTED


COMPACTED = (Topic.GPUS, Topic.POD_RESOURCES, Topic.HEARTBEATS)
ESSENTIAL = (*COMPACTED, Topic.USAGE, Topic.DECISIONS)
"""Nothing starts without these. Any other topic matters only to the calls that name it."""
DECISIONS_KEPT_DAYS, ACCOUNTS_KEPT_DAYS = 7, 400

_MINUTE_MS = 60_000
_HOUR_MS = 60 * _MINUTE_MS
_DAY_MS = 24 * _HOUR_MS
_RETENTION_MS = {
    Topic.USAGE: 6 * _HOUR_MS,
    Topic.DECISIONS: DECISIONS_KEPT_DAYS * _DAY_MS,
    Topic.ACCOUNTS: ACCOUNTS_KEPT_DAYS * _DAY_MS,
}


def required_config(topic: Topic) -> dict[str, tuple[str, str]]:
    """The settings that correctness rests on, each with what goes wrong without it."""
    policy = (
        ("compact", "Kafka would drop the last snapshot of a quiet node")
        if topic.compacted
        else ("delete", "Kafka would drop history that has the same key")
    )
    return {
        "cleanup.policy": policy,
        "message.timestamp.type": ("LogAppendTime", "nodes' own clocks would date the records"),
    }


def initial_config(topic: Topic) -> dict[str, str]:
    """What a new topic gets. Operators may tune all but the required settings."""
    # The open segment is never compacted, so its age and size bound a replay.
    tuning: dict[str, object] = (
        {
            "segment.ms": 5 * _MINUTE_MS,
            "segment.bytes": 16 * 2**20,
            "min.cleanable.dirty.ratio": 0.1,
            "max.compaction.lag.ms": 10 * _MINUTE_MS,
        }
        if topic.compacted
        else {"segment.ms": _HOUR_MS, "retention.ms": _RETENTION_MS[topic]}
    )
    if topic is Topic.ACCOUNTS:
        # Hourly segments would be 10,000 open files, and a broker's own size limit would cut in.
        tuning |= {"segment.ms": 7 * _DAY_MS, "retention.bytes": -1, "compression.type": "gzip"}
        tuning["flush.messages"] = 1  # Or a lone broker would lose its last records with its power.
    required = {key: value for key, (value, _) in required_config(topic).items()}
    return {key: str(value) for key, value in tuning.items()} | required
