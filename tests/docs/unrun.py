"""The manual's commands that test_pages.py does not run. test_unrun.py parses them instead."""

import re

from tests.docs.shown import commands

NEED_A_CLUSTER = {
    "helm install gpubus deploy/chart",
    "helm upgrade gpubus deploy/chart",
    "helm uninstall gpubus -n gpubus",
    "kubectl -n gpubus rollout restart deployment/gpubus-scheduler",
    "kubectl -n gpubus rollout status deployment/gpubus-kafka",
    "kubectl get tfjobs",
    "gpubus why lws/llm",
}
NEED_A_CARD = {
    "gpubus agent --holder",
    "python -m gpubus.holder",
    "gpubus doctor --smoke --node NODE",
    "sh -c 'echo $GPUBUS_SHARES'",
}
NEED_DOCKER = {
    "docker build -f deploy/Dockerfile",
    "docker compose",
}
OF_OTHER_PROJECTS = {
    "arena top",
    "kubectl inspect gpushare",
    "nvidia-ctk cdi generate",
    "nvidia-smi",
    "ssh -L",
}
"""These need programs that are not here, so nothing checks them."""
SUITES = {"make"}
"""Each is a suite or a benchmark of its own."""
RUN_ELSEWHERE = {
    "gpubus up --nodes nodes.yaml": "tests/e2e/test_examples.py",
    "gpubus up --bus kafka": "tests/e2e/test_faults.py",
    "gpubus up --node-pools FILE": "tests/e2e/test_scale_up.py",
    "kcat -C": "tests/monitoring/test_live.py",
    "kubectl get pods -A --field-selector spec.nodeName=": "tests/e2e/test_gate.py",
    "pip install": "tests/install/test_install.py",
    "pipx install": "tests/install/test_install.py",
}
LISTED = {*NEED_A_CLUSTER, *NEED_A_CARD, *NEED_DOCKER, *OF_OTHER_PROJECTS, *SUITES, *RUN_ELSEWHERE}
"""Each entry is the first words of a command."""


def begins(line, words):
    return f"{line} ".startswith(f"{words} ")


def is_variable(line):
    return re.fullmatch(r'[A-Z]+="[^"]*"', line)


def is_listed(line):
    return is_variable(line) or any(begins(line, words) for words in LISTED)


def to_run(page):
    """A plain `gpubus up` is left out, since it is what the others run on."""
    return [
        each for each in commands(page) if each.line != "gpubus up" and not is_listed(each.line)
    ]
