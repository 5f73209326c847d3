import re

import pytest

from tests.chart.helm import HelmError, render


@pytest.mark.parametrize(
    ("part", "arguments", "words"),
    [
        ("server", ["--log-level=debug", "--routing=opt-in"], "--routing, .* set webhook.routing"),
        ("server", ["--bind-deadline-seconds", "9"], "set server.bindDeadlineSeconds"),
        ("server", ["--no-leader-elect"], "server.extraArgs sets --no-leader-elect, .* remove it"),
        ("agent", ["--gpushare-unit=MiB"], "agent.extraArgs .* set gpushare.unit"),
    ],
)
async def test_a_flag_that_the_chart_keeps_in_step_is_refused(part, arguments, words):
    with pytest.raises(HelmError, match=words):
        await render({part: {"extraArgs": arguments}})


async def test_other_flags_are_passed_on():
    arguments = ["--kafka-replication=2", "--evict-over-share-seconds", "300"]
    server = (await render({"server": {"extraArgs": arguments}}))["Deployment", "gpubus-server"]
    assert server["spec"]["template"]["spec"]["containers"][0]["args"][-3:] == arguments


async def test_shares_are_protected_unless_the_values_say_otherwise():
    async def negations(on):
        agent, server = {"driverLimits": on}, {"evictOverusers": on}
        values = {"agent": agent, "server": server, "mps": {"enabled": True, "multiUser": on}}
        text = repr(await render(values if on is not None else {"mps": {"enabled": True}}))
        return set(re.findall(r"--no-(driver-limits|evict-overusers|multi-user)", text))

    assert await negations(None) == set()
    assert len(await negations(False)) == 3
