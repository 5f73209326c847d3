"""What cannot run on the local stack is at least read by the program that would run it."""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys
from functools import reduce
from itertools import pairwise
from operator import getitem

import pytest
import typer.main
import yaml

from deploy.chart_files import CHART
from gpubus.cli.main import app
from gpubus.local import install
from tests.chart.helm import helm, render
from tests.docs import shown, unrun
from tests.support.compose import compose_services

LINES = sorted(
    {
        each.line
        for page in shown.PAGES
        for each in shown.commands(page)
        if unrun.is_listed(each.line)
    }
)


def lines_of(program):
    found = [shlex.split(line.partition(" | ")[0]) for line in LINES if unrun.begins(line, program)]
    assert found
    return found


def test_the_list_has_only_what_a_page_shows():
    unused = (words for words in unrun.LISTED if not any(unrun.begins(x, words) for x in LINES))
    assert list(unused) == []
    assert [file for file in unrun.RUN_ELSEWHERE.values() if not (shown.ROOT / file).exists()] == []


def test_gpubus_parses_its_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FILE", "nodes.yaml"):
        (tmp_path / name).touch()
    for words in lines_of("gpubus") + [line[4:] for line in lines_of("docker compose exec")]:
        command = typer.main.get_command(app).commands[words[1]]
        command.make_context(words[1], words[2:])


class Parsed(Exception):
    pass


def parse_python(words, monkeypatch):
    """Run `python -m MODULE …` until it has read its arguments."""
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        raise Parsed(parse(parser))

    with monkeypatch.context() as patch:
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(sys, "argv", words[2:])
        with pytest.raises(Parsed):
            runpy.run_module(words[2], run_name="__main__")


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_make_has_each_target_and_its_program_takes_the_arguments(monkeypatch):
    programs = lines_of("python")
    bare = {"PATH": os.environ["PATH"]}  # Or the make that runs this test would hand on its ARGS.
    for page in shown.PAGES:
        lines = [each.line for each in shown.commands(page)]
        variables = [line for line in lines if unrun.is_variable(line)]
        for line in (line for line in lines if unrun.begins(line, "make") and "…" not in line):
            script = "\n".join([*variables, f"{line} --just-print"])
            options = {"cwd": shown.ROOT, "env": bare, "text": True, "timeout": 60}
            recipe = subprocess.check_output(["bash", "-c", script], **options)
            programs += map(shlex.split, re.findall(r"python -m benchmarks\..*", recipe))
    assert len(programs) > 30
    for words in programs:
        parse_python(words, monkeypatch)


async def test_kubectl_takes_the_flags_and_the_chart_has_the_objects():
    kubectl, objects = await install.kubernetes_bin() / "kubectl", await render({})
    for words in (each for each in lines_of("kubectl") if "inspect" not in each):  # A plugin.
        subprocess.run([kubectl, *words[1:], "--help"], check=True, capture_output=True, timeout=60)
        for name in re.findall(r"deployment/(\S+)", " ".join(words)):
            assert ("Deployment", name) in objects


async def test_helm_takes_the_flags_and_the_chart_the_values():
    for words in lines_of("helm"):
        await helm(*words[1:], "--help")
        if values := [f"--set={value}" for flag, value in pairwise(words) if flag == "--set"]:
            await helm("template", shown.ROOT / words[3], "--kube-version=v1.34.3", *values)


def test_the_chart_has_every_value_that_a_page_names():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    pattern = rf"`(?:--set )?((?:{'|'.join(values)})(?:\.[a-zA-Z]+)+)[`=:]"
    named = {name for text in shown.PAGES.values() for name in re.findall(pattern, text)}
    assert len(named) > 40

    def exists(name):
        *parents, last = name.split(".")
        return last in reduce(getitem, parents, values)

    assert sorted(name for name in named if not exists(name)) == []


def test_docker_finds_its_files_and_services():
    for words in lines_of("docker build"):
        assert (shown.ROOT / words[words.index("-f") + 1]).exists()
    assert {words[3] for words in lines_of("docker compose exec")} <= compose_services().keys()
