"""Running a command until it is stopped: signals, logging and Kafka, with their flags."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import uvloop

from gpubus.cli.options import flag
from pipeline.bus.base import Bus
from pipeline.bus.settings import KafkaSettings, SaslMechanism

LogLevel = Literal["debug", "info", "warning", "error"]
Level = Annotated[LogLevel, flag("log-level", "How much to log.")]
_kafka_flag = partial(flag, rich_help_panel="Kafka")
TopicPrefix = Annotated[str, _kafka_flag("topic-prefix", "Start of the topics' names.")]


@dataclass(frozen=True, kw_only=True)
class KafkaFlags(KafkaSettings):
    address: Annotated[str, _kafka_flag("kafka", "Brokers: host:port, joined by commas.")]
    topic_prefix: TopicPrefix = KafkaSettings.topic_prefix
    partitions: Annotated[
        int, _kafka_flag("kafka-partitions", "Of each topic, for good.", min=1, max=256)
    ] = KafkaSettings.partitions
    replication: Annotated[
        int | None, _kafka_flag("kafka-replication", "Of new topics; by default up to 3.", min=1)
    ] = None
    tls: Annotated[bool, _kafka_flag("kafka-tls", "Use TLS, as any file below implies.")] = False
    ca_file: Annotated[Path | None, _kafka_flag("kafka-ca-file", "Authority to trust.")] = None
    cert_file: Annotated[Path | None, _kafka_flag("kafka-cert-file", "Our certificate.")] = None
    key_file: Annotated[Path | None, _kafka_flag("kafka-key-file", "Its key.")] = None
    sasl_mechanism: Annotated[
        SaslMechanism | None, _kafka_flag("kafka-sasl-mechanism", "Use SASL.")
    ] = None
    sasl_username: Annotated[str | None, _kafka_flag("kafka-sasl-username", "SASL user.")] = None
    sasl_password: Annotated[
        str | None, _kafka_flag("kafka-sasl-password", "Prefer the variable to the flag.")
    ] = field(default=None, repr=False)
    sasl_token_file: Annotated[
        Path | None, _kafka_flag("kafka-sasl-token-file", "For OAUTHBEARER; read at each login.")
    ] = None


def tune_collector() -> None:
    """The view is many long-lived objects with no cycles, and a scan of them would stall replies.

    So young collections stay small, a full one is rare, and none looks at what was imported.
    """
    gc.freeze()
    gc.set_threshold(10_000, 2, 1000)


def run_until_signal(work: Callable[[], Awaitable[None]], level: LogLevel) -> None:
    """SIGINT, SIGTERM and SIGHUP cancel the work, which is then no failure."""
    logging.basicConfig(level=level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    if level != "debug":
        # In an outage aiokafka logs several lines a second. We log the cause once.
        logging.getLogger("aiokafka").setLevel(logging.CRITICAL)

    async def run() -> None:
        task = asyncio.ensure_future(work())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(
                    number, lambda: task.cancelling() or task.cancel()
                )
        with contextlib.suppress(asyncio.CancelledError):
            await task

    uvloop.run(run())


def run_on_kafka(
    settings: KafkaSettings, work: Callable[[Bus], Awaitable[None]], level: LogLevel
) -> None:
    from pipeline.bus.kafka import KafkaBus

    async def run() -> None:
        async with contextlib.aclosing(KafkaBus(settings)) as bus:
            await work(bus)

    run_until_signal(run, level)
