"""Flags that several commands share. Every flag is also the variable `GPUBUS_<FLAG>`."""

import functools
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from gpubus.cli.running import LogLevel
from pipeline.bus.settings import KafkaSettings, SaslMechanism
from pipeline.manifests import GpushareUnit
from pipeline.request import PolicyName

_KAFKA = "Kafka"
_Command = Callable[..., None]


def flag(name: str, text: str, *short: str, **settings: Any) -> Any:
    variable = "GPUBUS_" + name.upper().replace("-", "_")
    if "min" in settings:
        settings["callback"] = _a_number
    return typer.Option(f"--{name}", *short, help=text, envvar=variable, **settings)


def _a_number(value: float | None) -> float | None:
    """NaN passes every range check, and as a lease it would never end."""
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("write a finite number")
    return value


def _kafka_flag(name: str, text: str, **settings: Any) -> Any:
    return flag(name, text, rich_help_panel=_KAFKA, **settings)


Level = Annotated[LogLevel, flag("log-level", "How much to log.")]
Kubeconfig = Annotated[
    Path | None, flag("kubeconfig", "Without it, the pod's service account is used.")
]
Policy = Annotated[PolicyName, flag("policy", "How nodes and cards are chosen.")]
GpushareCompat = Annotated[
    bool, flag("gpushare-compat", "Also write gpushare's pod annotations and node capacity.")
]
GpushareUnitFlag = Annotated[GpushareUnit, flag("gpushare-unit", "What aliyun.com/gpu-mem counts.")]
ClusterConfig = Annotated[
    Path | None, flag("kubeconfig", "The cluster; by default the local stack, or else kubectl's.")
]
StackDir = Annotated[Path, flag("dir", "The local stack's folder.")]
TopicPrefix = Annotated[str, _kafka_flag("topic-prefix", "Start of the topics' names.")]
Server = Annotated[
    str | None, flag("server", "The server's URL; by default the local stack's or the cluster's.")
]


def _kafka_settings(
    *,
    kafka: Annotated[str, _kafka_flag("kafka", "Brokers: host:port, joined by commas.")],
    topic_prefix: TopicPrefix = KafkaSettings.topic_prefix,
    partitions: Annotated[
        int, _kafka_flag("kafka-partitions", "Of each topic, for good.", min=1, max=256)
    ] = KafkaSettings.partitions,
    replication: Annotated[
        int | None, _kafka_flag("kafka-replication", "Of new topics; by default up to 3.", min=1)
    ] = None,
    tls: Annotated[bool, _kafka_flag("kafka-tls", "Use TLS, as any file below implies.")] = False,
    ca_file: Annotated[Path | None, _kafka_flag("kafka-ca-file", "Authority to trust.")] = None,
    cert_file: Annotated[Path | None, _kafka_flag("kafka-cert-file", "Our certificate.")] = None,
    key_file: Annotated[Path | None, _kafka_flag("kafka-key-file", "Its key.")] = None,
    mechanism: Annotated[
        SaslMechanism | None, _kafka_flag("kafka-sasl-mechanism", "Use SASL.")
    ] = None,
    username: Annotated[str | None, _kafka_flag("kafka-sasl-username", "SASL user.")] = None,
    password: Annotated[
        str | None, _kafka_flag("kafka-sasl-password", "Prefer the variable to the flag.")
    ] = None,
) -> KafkaSettings:
    return KafkaSettings(
        address=kafka,
        topic_prefix=topic_prefix,
        partitions=partitions,
        replication=replication,
        tls=tls,
        ca_file=ca_file,
        cert_file=cert_file,
        key_file=key_file,
        sasl_mechanism=mechanism,
        sasl_username=username,
        sasl_password=password,
    )


def with_flags(make: Callable[..., object], into: str = "") -> Callable[[_Command], _Command]:
    """Show a command's parameter `into`, or its first, as the flags from which `make` makes it."""
    added = inspect.signature(make).parameters

    def decorate(command: _Command) -> _Command:
        own = dict(inspect.signature(command).parameters)
        target = own.pop(into or next(iter(own))).name

        @functools.wraps(command)
        def run(*arguments: Any, **values: Any) -> None:
            made = make(**{name: values.pop(name) for name in added if name in values})
            command(*arguments, **{target: made}, **values)

        parameters = [*own.values(), *added.values()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def with_kafka_flags(command: _Command) -> _Command:
    """Show a command's first parameter, a KafkaSettings, as the flags that make one."""
    return with_flags(_kafka_settings)(command)
