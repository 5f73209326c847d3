"""A server's settings, from its flags and back to them."""

from pathlib import Path

from consumers.scheduler.scheduler import SchedulerSettings
from consumers.state.joined import ViewSettings
from gpubus.cli import serve
from gpubus.server_settings import ServerSettings
from pipeline.routing import RoutingSettings
from tests.support.command import Command


def test_the_view_has_the_defaults_of_the_flags():
    assert ServerSettings().view == ViewSettings()
    for name in ("reserve_after_s", "moves_per_hour"):
        assert getattr(ServerSettings(), name) == getattr(SchedulerSettings(), name)


async def test_a_local_stack_hands_its_settings_to_its_server(monkeypatch, capsys, tmp_path):
    command = Command(monkeypatch, capsys, tmp_path, tmp_path / "config")
    started = []
    monkeypatch.setattr(serve, "tune_collector", lambda: None)
    monkeypatch.setattr(serve, "run_on_kafka", lambda _, work, __: started.extend(work.args))
    settings = ServerSettings(
        reserve_after_s=0,
        moves_per_hour=0,
        steer_plain_pods=True,
        pool_file=Path("/pools.yaml"),
        lend_unguaranteed=True,
        quota_card_gb=32,
        node_lease_s=20,
        bus_outage_s=30,
        gpushare_compat=True,
        account_labels=["team", "app"],
        user_label="hub.jupyter.org/username",
        user_label_accounts=["system:serviceaccount:jhub:hub"],
        routing=RoutingSettings(routing="opt-in", leave_schedulers=("volcano",)),
    )
    await command(f"serve --kafka=127.0.0.1:1 {' '.join(settings.arguments())}")
    assert started == [settings]
    view = ViewSettings(lease_s=20, bus_outage_s=30, lend_unguaranteed=True, quota_card_gb=32)
    assert settings.view == view
