"""The wheel beside another package that has folders named `agents` and `pipeline`."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    run(sys.executable, "-m", "hatchling", "build", "-twheel", f"-d{folder}", cwd=ROOT)
    other = folder / "other-1-py3-none-any.whl"
    files = {
        "agents/__init__.py": "OWNER = 'other'",
        "agents/agent.py": "",
        "pipeline/__init__.py": "OWNER = 'other'",
        "other-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: other\nVersion: 1",
        "other-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        "other-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(other, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return {"gpubus": next(folder.glob("gpubus-*.whl")), "other": other}


def test_the_console_ships_whole(wheels):
    files = (ROOT / "gpubus/console").glob("[st]*/*.*")
    own = {str(each.relative_to(ROOT)) for each in files}
    assert {"gpubus/console/templates/map.html", "gpubus/console/static/console.js"} < own
    with zipfile.ZipFile(wheels["gpubus"]) as archive:
        assert own <= set(archive.namelist())


@pytest.mark.parametrize("order", [("gpubus", "other"), ("other", "gpubus")], ids="-then-".join)
def test_neither_package_harms_the_other(order, wheels, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    python = tmp_path / "venv/bin/python"
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    (site / "z-dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def pip(*arguments):
        run(sys.executable, "-m", "pip", f"--python={python}", *arguments, cwd=tmp_path)

    def says(code):
        return run(python, "-c", code, cwd=tmp_path).split()

    for name in order:
        pip("install", "--no-deps", "--no-index", "--no-compile", "-I", wheels[name])
    theirs = "import agents, pipeline; print(agents.OWNER, pipeline.OWNER)"
    assert says(theirs) == ["other", "other"]
    assert says("from gpubus import serve; import agents; print(agents.OWNER)") == ["other"]
    for start in ([python.with_name("gpubus")], [python, "-m", "gpubus"]):
        assert "--kafka" in run(*start, "agent", "--help", cwd=tmp_path)
    started = "import sys, atexit; sys.argv[1:] = ['--help']; from gpubus.__main__ import main"
    ours = "atexit.register(lambda: print(__import__('agents.node').__file__)); main()"
    assert says(f"{started}; {ours}")[-1] == str(site / "gpubus_lib/agents/__init__.py")

    pip("uninstall", "--yes", order[1])
    if order[0] == "other":
        assert says(theirs) == ["other", "other"]
    else:
        assert says("import pipeline.routing as r; print(r.review.__name__)") == ["review"]
