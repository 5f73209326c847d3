"""One stack with the default nodes for all pages, and the means to follow a page on it."""

import contextlib
import re
from pathlib import Path

import pytest
import yaml

from benchmarks.launch import launched_stack
from tests.docs import shown
from tests.docs.unrun import to_run
from tests.support.reader import Reader

_FIGURE = r"(?<!\S)(-|~\w+ \(\S+\)|[\d.,/]+(-\d+)?[%smhd]?)(?!\S)"


class Page(Reader):
    """A reader with a page before them, who keeps count of the commands that are left."""

    def open(self, name):
        self.name = name
        self.blanks = dict(shown.BLANKS)
        self.left = to_run(name)
        for block in shown.blocks(name, "yaml"):
            if named := re.match(r"# (\S+\.yaml)\n", block):
                if not (file := Path(named[1])).exists():
                    file.write_text(block)
                assert [*yaml.safe_load_all(block)] == [*yaml.safe_load_all(file.read_text())]

    def take(self, start):
        found = next((each for each in self.left if each.line.startswith(start)), None)
        assert found, f"{self.name} has no further command that begins with: {start}"
        self.left.remove(found)
        return found

    def _filled_in(self, command):
        pattern = "|".join(rf"\b{re.escape(blank)}\b" for blank in self.blanks)
        return re.sub(pattern, lambda blank: self.blanks[blank[0]], command.line)

    async def shows(self, start, *prints, status=0, then=None, made_up=False):
        """Run the page's next command that begins so, and check its outcome.

        That is the output on the page, the lines in `prints`, and what the command `then[0]` prints
        afterwards. Where the page's figures are `made_up`, any figure may stand in their place.
        """
        command = self.take(start)
        output = [re.sub(_FIGURE, "…", line) if made_up else line for line in command.output]
        wanted = (*output, *prints)
        assert wanted or then, f"say what this should do: {command.line}"
        said = await self.sees(self._filled_in(command), *wanted, status=status)
        if then:
            await self.sees(*then)
        return said

    @contextlib.asynccontextmanager
    async def starts(self, start, *prints):
        """The same for a command that goes on until Ctrl-C."""
        command = self.take(start)
        async with self.beside(self._filled_in(command), *command.output, *prints) as said:
            yield said

    async def follow(self, up_to=None):
        """Run the commands in turn. A kubectl needs no output, as it only prepares the next."""
        while self.left and not (up_to and self.left[0].line.startswith(up_to)):
            command = self.left[0]
            if command.line.startswith("kubectl") and not command.output:
                await self.run(self._filled_in(self.take(command.line)))
            else:
                await self.shows(command.line)


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    with launched_stack(tmp_path_factory.mktemp("stack"), "--account-label=team") as launched:
        for namespace in ("gpubus", "lab", "ml", "research", "sandbox", "speech", "vision", "web"):
            launched.kubectl("create", "namespace", namespace)
        yield launched


@pytest.fixture
async def page(request, stack, monkeypatch, capsys, tmp_path):
    """The page that the test's `page` mark names. It fails if the test has left a command out."""
    made = Page(stack, monkeypatch, capsys, tmp_path)
    made.open(*request.node.get_closest_marker("page").args)
    yield made
    await made.clear()
    assert [each.line for each in made.left] == [], f"{made.name} shows commands that did not run"
