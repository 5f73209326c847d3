"""The local control plane, with what a chart's pods need of a real one."""

import json
from pathlib import Path
from typing import Literal

from gpubus.local.control_plane import ControlPlane
from gpubus.local.process import Child

_AUDITED = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts:gpubus"]}],
}


class FullPlane(ControlPlane):
    def __init__(self, binaries: Path, folder: Path) -> None:
        super().__init__(binaries, folder)
        self._audit_log, policy = folder / "audit.jsonl", folder / "audit-policy.json"
        policy.write_text(json.dumps(_AUDITED))
        self._added = {
            "kube-apiserver": [
                "--disable-admission-plugins=TaintNodesByCondition",
                f"--audit-policy-file={policy}",
                f"--audit-log-path={self._audit_log}",
            ],
            "kube-controller-manager": [
                "--controllers=endpoint,endpointslice,root-ca-cert-publisher",
                "--controllers=persistentvolume-binder,pvc-protection,pv-protection",
                f"--root-ca-file={self.cert_file}",
            ],
        }

    def calls(self, decision: Literal["allow", "forbid"]) -> set[tuple[str, str, str]]:
        """The account, verb and resource of the calls from the namespace gpubus that got it."""
        *lines, _unfinished = self._audit_log.read_text().split("\n")
        return {
            (
                event["user"]["username"].rpartition(":")[2],
                event["verb"],
                "/".join(filter(None, (about["resource"], about.get("subresource")))),
            )
            for event in map(json.loads, lines)
            if (about := event.get("objectRef"))
            and event["annotations"]["authorization.k8s.io/decision"] == decision
        }

    def _child(self, name: str, *flags: str) -> Child:
        kept = (flag for flag in flags if not flag.startswith("--disable-admission-plugins"))
        return super()._child(name, *kept, *self._added.get(name, ()))
