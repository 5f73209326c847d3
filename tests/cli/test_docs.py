"""The manual keeps up with the code."""

import re
from pathlib import Path

from consumers.state.refusals import Refusal

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def test_every_reason_for_waiting_is_explained():
    rows = re.findall(r"^\| (.+) \| \S.* \|$", (ROOT / "docs/pending.md").read_text(), re.M)
    explained = re.findall(r"`([^`]+)`", " ".join(rows))
    assert [phrase for phrase in Refusal if phrase not in explained] == []


def test_every_link_leads_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^):#]+)[#)]", page.read_text())
    ]
    assert len(links) > 20
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.+)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_anchor_is_a_heading():
    links = [
        (page.name, page.parent / target if target else page, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", page.read_text())
    ]
    assert len(links) > 20
    assert [link for link in links if link[2] not in anchors(link[1])] == []
