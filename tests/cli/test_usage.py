"""A wrong setting gets one line, and the right exit status."""

import os
import subprocess
import sys

import pytest
import typer

from consumers.api.items import PodItem
from gpubus.cli.main import app
from gpubus.local.process import HOST, free_port
from gpubus.render.grid import Page, text_console
from gpubus.render.nodes import draw_nodes

CLOSED = f"{HOST}:{free_port()}"
SERVE = f"serve --kafka {CLOSED}"
WRONG = {
    "no broker given": ("serve", 2, "--kafka"),
    "no port": ("serve --kafka broker", 2, "write it as host:9092"),
    "a bad number": (f"{SERVE} --port http", 2, "--port"),
    "a bad choice": (f"{SERVE} --gpushare-unit GB", 2, "GiB"),
    "not a number": (f"{SERVE} --lease-seconds nan", 2, "--lease-seconds"),
    "no token": (f"{SERVE} --kafka-sasl-mechanism OAUTHBEARER", 2, "--kafka-sasl-token-file"),
    "an empty token": (
        f"{SERVE} --kafka-sasl-mechanism OAUTHBEARER --kafka-sasl-token-file /dev/null",
        2,
        "does not hold one token",
    ),
    "half of SASL": (f"{SERVE} --kafka-sasl-username u", 2, "--kafka-sasl-password"),
    "no such authority": (f"{SERVE} --kafka-ca-file nowhere.pem", 2, "--kafka-ca-file"),
    "a bad prefix": (f"{SERVE} --topic-prefix a/b", 2, "--topic-prefix"),
    "no cluster": (SERVE, 2, "pass --kubeconfig FILE"),
    "no such kubeconfig": (f"{SERVE} --kubeconfig nowhere", 2, "--kubeconfig: cannot use nowhere"),
    "a bad node name": (f"agent --kafka {CLOSED} --node Big_One", 2, "kubectl get nodes"),
    "no node file": ("up --nodes nowhere.yaml", 2, "cannot read nowhere.yaml"),
    "two buses": (f"up --bus memory --kafka {CLOSED}", 2, "drop one"),
    "no stack": ("fault a stop", 1, "start one with `gpubus up`"),
    "no server given": ("top node", 2, "give --server URL"),
    "no server there": (f"top node --server http://{CLOSED}", 1, "no answer from"),
    "not a URL": ("top node --server nonsense", 2, "write it as http://host:8080"),
}


def gpubus(folder, line, **variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("GPUBUS_", "KUBE"))}
    env |= {"HOME": str(folder)} | variables
    command = [sys.executable, "-m", "gpubus", *line.split()]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(("line", "status", "cure"), WRONG.values(), ids=list(WRONG))
def test_one_line(tmp_path, line, status, cure):
    result = gpubus(tmp_path, line)
    (message,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (status, "")
    assert cure in message


def test_a_variable_stands_for_its_flag(tmp_path):
    assert "'broker' is not an address" in gpubus(tmp_path, "serve", GPUBUS_KAFKA="broker").stderr


def test_a_services_link_variable_is_no_setting(tmp_path):
    assert "--kubeconfig" in gpubus(tmp_path, SERVE, GPUBUS_PORT=f"tcp://{CLOSED}").stderr


def test_every_flag_has_its_variable():
    def options(command):
        yield from (p for p in command.params if p.opts[0].startswith("--"))
        for child in getattr(command, "commands", {}).values():
            yield from options(child)

    commands = typer.main.get_command(app).commands.values()
    found = {p.opts[0]: p.envvar for command in commands for p in options(command)}
    assert len(found) > 20
    assert found == {flag: "GPUBUS_" + flag[2:].upper().replace("-", "_") for flag in found}


def test_users_text_stays_text_in_a_table(capsys):
    fields = {"uid": "u", "state": "waiting", "node": None, "containers": {}, "whole_cards": 0}
    reason = "[red]x[/red] :smile: \x1b[2J"
    page = Page(text_console())
    draw_nodes(
        page,
        [],
        [PodItem(namespace="ns", name="p", reason=reason, refusals={}, **fields)],
    )
    page.print()
    assert r"[red]x[/red] :smile: \x1b[2J" in capsys.readouterr().out
