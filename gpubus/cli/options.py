"""Flags that several commands share. Every flag is also the variable `GPUBUS_<FLAG>`."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from gpubus.cli.running import LogLevel
from gpubus.stack_file import DEFAULT_DIR
from pipeline.bus.settings import KafkaSettings, SaslMechanism
from pipeline.manifests import GpushareUnit

if TYPE_CHECKING:
    from gpubus.client.discovery import Access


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


class Flags(NamedTuple):
    """In `Annotated`: the parameter stands for the flags of `make`, and gets what that returns.

    A parameter whose type is a dataclass needs none. It stands for the flags of its fields.
    """

    make: Callable[..., object]
    without: Collection[str] = ()


def flags_of(make: Callable[..., object]) -> Iterator[inspect.Parameter]:
    """Its own flags and arguments, and then the flags that its other parameters stand for."""
    parameters = inspect.signature(make).parameters.values()
    for each in parameters:
        if hasattr(each.annotation, "__metadata__") and not _group(each):
            yield each.replace(kind=each.KEYWORD_ONLY)
    for group in filter(None, map(_group, parameters)):
        yield from (each for each in flags_of(group.make) if each.name not in group.without)


def bound(make: Callable[..., Any], values: Mapping[str, object]) -> Callable[[], Any]:
    """`make` with its arguments. `values` are those of `flags_of(make)`, by name."""
    arguments = {}
    for name, each in inspect.signature(make).parameters.items():
        if group := _group(each):
            arguments[name] = bound(group.make, values)()
        elif name in values:
            arguments[name] = values[name]
    return partial(make, **arguments)


def _group(parameter: inspect.Parameter) -> Flags | None:
    if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
        return Flags(parameter.annotation)
    notes = getattr(parameter.annotation, "__metadata__", ())
    return next((note for note in notes if isinstance(note, Flags)), None)


_kafka_flag = partial(flag, rich_help_panel="Kafka")


Level = Annotated[LogLevel, flag("log-level", "How much to log.")]
Kubeconfig = Annotated[
    Path | None, flag("kubeconfig", "Without it, the pod's service account is used.")
]
GpushareUnitFlag = Annotated[GpushareUnit, flag("gpushare-unit", "What aliyun.com/gpu-mem counts.")]
StackDir = Annotated[Path, flag("dir", "The local stack's folder.")]
TopicPrefix = Annotated[str, _kafka_flag("topic-prefix", "Start of the topics' names.")]


def _access(
    server: Annotated[
        str | None,
        flag("server", "The server's URL; by default the local stack's or the cluster's."),
    ] = None,
    kubeconfig: Annotated[
        Path | None,
        flag("kubeconfig", "The cluster; by default the local stack, or else kubectl's."),
    ] = None,
    context: Annotated[str | None, flag("context", "The kubeconfig's context to use.")] = None,
    folder: StackDir = DEFAULT_DIR,
) -> "Access":
    from gpubus.client.discovery import Access

    return Access(server, kubeconfig, folder, context or None)


AccessFlags = Annotated["Access", Flags(_access)]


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
