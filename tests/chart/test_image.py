"""The build's context. tests/runtime builds the image itself."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_context_holds_just_what_the_wheel_is_made_of():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    needed = {"pyproject.toml", project["project"]["readme"], *packages}
    copies = re.findall(r"^COPY (?!--)(.+) \S+$", (ROOT / "deploy/Dockerfile").read_text(), re.M)
    assert set(" ".join(copies).split()) == needed
    assert set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M)) == needed
