import typer

from agents.node import NodeSettings
from gpubus.cli.main import app


def test_an_agent_with_its_defaults_waits_out_any_servers_bind():
    commands = typer.main.get_command(app).commands
    agent, server = (
        next(each for each in commands[name].params if "--bind-deadline-seconds" in each.opts)
        for name in ("agent", "serve")
    )
    assert min(agent.default, NodeSettings.bind_deadline_s) >= server.max
