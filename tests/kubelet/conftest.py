"""These tests run in one pytest inside the sandbox, whose reports are replayed outside."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kubelet.pods import Pods
from tests.kubelet.rig import sandbox
from tests.kubelet.rig.node import running_rig

collect_ignore = ["upgrade"]  # See `make test-upgrade`.
HERE = Path(__file__).parent
REPORTS = "SANDBOX_REPORTS_FD"
LIMIT_S = 1200
_reports = pytest.StashKey()


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    with running_rig(tmp_path_factory.mktemp("rig")) as rig:
        yield rig


@pytest.fixture
async def pods(rig):
    async with rig.api() as api:
        pods = Pods(api, rig.runtime)
        yield pods
        for child in filter(
            None, (rig.agent, rig.holder, rig.kubelet)
        ):  # Shown if the test has failed.
            print(child.name, child.log.read_text()[-3000:], sep="\n")
        await pods.delete_all()
    rig.stop_agent()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if sandbox.inside():
        data = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
        os.write(int(os.environ[REPORTS]), json.dumps(data).encode() + b"\n")
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    if sandbox.inside() or HERE not in item.path.parents:
        return None
    config, where = item.config, {"nodeid": item.nodeid, "location": item.location}
    if _reports not in config.stash:
        config.stash[_reports] = _run_inside(item.session)
        config.add_cleanup(config.stash[_reports].close)
    item.ihook.pytest_runtest_logstart(**where)
    for report in config.stash[_reports]:
        item.ihook.pytest_runtest_logreport(report=report)
        if report.when == "teardown":
            break
    else:
        cause = (
            "the sandbox ended early, and printed why; it needs setpriv, unshare, ip and "
            "unprivileged user namespaces"
        )
        report = pytest.TestReport(
            **where, keywords={}, outcome="failed", longrepr=cause, when="call"
        )
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(**where)
    return True


def _run_inside(session):
    config = session.config
    tests = [item.nodeid for item in session.items if HERE in item.path.parents]
    options = [
        "-p",
        "no:cacheprovider",
        f"--tb={config.option.tbstyle}",
        "-qq",
        "--no-summary",
        "--log-disable=aiokafka",
    ]
    source, sink = os.pipe()
    command = ["timeout", "-sKILL", str(LIMIT_S), sys.executable, "-m", "pytest", *options, *tests]
    process = sandbox.start(["env", f"{REPORTS}={sink}", *command], [sink], subprocess.DEVNULL)
    os.close(sink)
    try:
        with os.fdopen(source) as lines:
            for line in lines:
                yield config.hook.pytest_report_from_serializable(
                    config=config, data=json.loads(line)
                )
    finally:
        process.kill()
        process.wait(30)
