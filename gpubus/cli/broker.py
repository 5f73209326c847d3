"""`gpubus broker-operator`, which only the chart runs."""

from functools import partial
from pathlib import Path
from typing import Annotated

from gpubus.broker.operator import operate
from gpubus.cli.options import Kubeconfig, flag
from gpubus.cli.running import Level, run_until_signal


def broker_operator(
    *,
    namespace: Annotated[str, flag("namespace", "The release's.")],
    broker: Annotated[str, flag("broker", "The chart's broker, as host:port.")],
    old_broker: Annotated[str, flag("old-broker", "Where an earlier chart's broker would be.")],
    state_dir: Annotated[Path, flag("state-dir", "A private folder, for a key.")],
    kubeconfig: Kubeconfig = None,
    log_level: Level = "info",
) -> None:
    """Keep the certificates of the chart's broker, and copy an earlier broker's records to it."""
    work = partial(operate, kubeconfig, namespace, broker, old_broker, state_dir)
    run_until_signal(work, log_level)
