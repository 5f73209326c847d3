"""The flags that the operator's views share."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from gpubus.cli.options import Flags, StackDir, flag
from gpubus.cli.output import Output
from gpubus.client.discovery import Access
from gpubus.client.scope import Scope
from gpubus.stack_file import DEFAULT_DIR
from pipeline.errors import UsageError

INTERVAL_S = 2.0

Watch = Annotated[bool, flag("watch", "Keep showing it as it changes.", "-w")]
TimeZone = Annotated[str, flag("timezone", "Of the times that are given and shown.")]
Interval = Annotated[float, flag("interval", "Seconds between the reads of --watch.", min=0.1)]
IgnoredNamespace = Annotated[
    str | None, flag("namespace", "Ignored, as a node is in no namespace.", "-n")
]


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
    as_user: Annotated[
        str | None, flag("as", "See what this user sees, as with kubectl.", metavar="USER")
    ] = None,
    folder: StackDir = DEFAULT_DIR,
) -> Access:
    return Access(server, kubeconfig, folder, context or None, as_user or None)


AccessFlags = Annotated[Access, Flags(_access)]


@dataclass(frozen=True, kw_only=True)
class ViewFlags:
    access: AccessFlags
    namespace: Annotated[
        str | None, flag("namespace", "By default the kubeconfig context's.", "-n")
    ] = None
    everywhere: Annotated[bool, flag("all-namespaces", "Look in every namespace.", "-A")] = False
    output: Output = "table"
    watch: Watch = False
    interval_s: Interval = INTERVAL_S

    def scope(self, namespace: str | None = None) -> Scope:
        """A name's own namespace comes first, then -A, as with kubectl, and then -n."""
        if namespace is None and self.everywhere:
            return Scope(None)
        chosen = namespace or self.namespace or self.access.namespace
        if not re.fullmatch(r"[a-z0-9][-a-z0-9]{0,62}", chosen):
            raise UsageError(f"{chosen!r} is no namespace's name; see kubectl get namespaces")
        return Scope(chosen)

    def narrowed(self) -> Scope:
        """For a view that spans all namespaces unless -n is given."""
        return self.scope() if self.namespace else Scope(None)

    def locate(self, name: str | None) -> tuple[Scope, str | None]:
        """Tables write `namespace/name`, so a name may be given so too."""
        if name is None:
            return self.scope(), None
        namespace, _, name = name.removeprefix("pod/").rpartition("/")
        if not name:
            raise UsageError("the name is empty; write NAME or NAMESPACE/NAME")
        return self.scope(namespace or None), name
