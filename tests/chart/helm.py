"""Runs the real Helm, which sees no cluster but the one that it is given."""

import asyncio
import json
import os
import subprocess
import tempfile
from pathlib import Path

import yaml

from deploy.chart_files import CHART
from gpubus.local import install

EVERYTHING = {
    "imagePullSecrets": [{"name": "123"}],
    "agent": {"mode": "observe", "cdiKind": "nvidia.com/gpu", "privileged": False, "maxUnavailable": 2},
    "mps": {"enabled": True},
    "server": {"policy": "spread", "accountLabels": ["example.com/team"], "userLabel": "a.b/user", "userLabelAccounts": ["system:serviceaccount:a:hub"], "tlsPort": 10250, "extraArgs": ["--shortlist-over=0"], "podAnnotations": {"note": "a: {{ b }} #"}},
    "kafka": {
        "enabled": False,
        "topicPrefix": "true",
        "external": {
            "brokers": ["a.invalid:9093", "b.invalid:9093"],
            "tls": {"enabled": True, "caSecret": "ca", "clientSecret": "client"},
            "sasl": {"mechanism": "SCRAM-SHA-512", "secret": "login"},
        },
    },
    "tls": {"serverSecret": "server", "schedulerSecret": "scheduler", "schedulerCommonName": "a: b"},
    "gpushare": {"compat": True, "unit": "MiB"},
    "mirror": {"namespace": "default", "installCrds": False},
    "quotas": {"installTeamCrd": False},
    "rbac": {"viewers": [{"kind": "Group", "name": "ml"}], "publicDiscovery": False, "selfService": False},
    "dashboards": {"enabled": True},
}  # fmt: skip
"""The other side of nearly every choice that the defaults make."""


class HelmError(Exception):
    pass


async def helm_program() -> Path:
    return await install.program("helm", "kubernetes-helm=4.2")


async def helm(*arguments, values=None, kubeconfig=os.devnull) -> str:
    command = [await helm_program(), *arguments, f"--kubeconfig={kubeconfig}"]
    with tempfile.TemporaryDirectory() as home:
        result = await asyncio.to_thread(
            subprocess.run,
            command if values is None else [*command, "--values=-"],
            input=json.dumps(values),
            env={"HOME": home},
            capture_output=True,
            text=True,
            timeout=120,
        )
    if result.returncode:
        raise HelmError(result.stderr)
    return result.stdout


async def render(values, namespace="gpubus", version="v1.34.3", apis=(), chart=CHART):
    """The chart's objects, by kind and name."""
    where = (f"--namespace={namespace}", f"--kube-version={version}")
    offered = [f"--api-versions={api}" for api in apis]
    text = await helm("template", "gpubus", chart, *where, *offered, values=values)
    objects = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}
