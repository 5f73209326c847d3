"""Writes what the chart shares with the local stacks: `python -m deploy.chart_files`."""

from pathlib import Path
from typing import Any

import yaml

from consumers.compat.crds import definitions, pod_group_definitions, quota_definitions
from consumers.extender.admission import PATH
from consumers.security.login_objects import CREATE_RULE, login_definition, login_policy
from gpubus.scheduler_config import in_cluster_config
from pipeline.routing.creators import WORKLOADS, plural, policy_objects
from pipeline.routing.registration import registration_template

CHART = Path(__file__).parent / "chart"

_NAMESPACE = "{{ .Release.Namespace }}"
_HEADER = "# Written by `python -m deploy.chart_files`. Edit the code that it names.\n"


def chart_files() -> dict[Path, str]:
    service = {"namespace": _NAMESPACE, "name": "gpubus", "port": 443, "path": PATH}
    scheduler = in_cluster_config(f"https://gpubus.{_NAMESPACE}.svc", _NAMESPACE, "/etc/gpubus/tls")
    documents: dict[str, Any] = {
        "scheduler": scheduler,
        # No caBundle, not even an empty one: Helm would own it, and fight the server for it.
        "webhook": registration_template(
            {"service": service},
            takes_all='{{ ne (.Values.webhook.routing | default "all") "opt-in" }}',
            left_schedulers="{{ .Values.webhook.leaveSchedulers | default list | toJson }}",
            mapped="{{ .Values.webhook.resourceMap | default dict | keys | sortAlpha | toJson }}",
        ),
        "people": {
            "items": policy_objects(),
            "rules": [
                {"apiGroups": [group], "resources": list(map(plural, kinds)), "verbs": ["get"]}
                for group, kinds in WORKLOADS.items()
            ],
        },
        "logins": {"items": [login_definition(), *login_policy()], "rules": [CREATE_RULE]},
        "pod-groups": {"items": pod_group_definitions()},
        "quotas": {"items": quota_definitions()},
        "crds": {"items": definitions()},
    }
    # Copies, since Flux drops the symbolic links of a chart that it takes from Git.
    copies = {CHART / "files/alerts.yaml": CHART.parent / "prometheus/alerts.yaml"} | {
        CHART / "files/dashboards" / board.name: board
        for board in CHART.parent.glob("grafana/dashboards/*.json")
    }
    return {copy: source.read_text() for copy, source in copies.items()} | {
        # A folded line could cut a template's braces in two.
        CHART / "files" / f"{name}.yaml": _HEADER
        + yaml.safe_dump(body, sort_keys=False, width=9999)
        for name, body in documents.items()
    }


if __name__ == "__main__":
    for path, text in chart_files().items():
        path.write_text(text)
