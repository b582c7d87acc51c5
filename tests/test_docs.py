"""The manual's examples run, its links lead somewhere, and its op reference is current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from support import python

from fuseplan.frontends.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = python("\n".join(blocks(page, "python")))
    for shown in blocks(page, "text"):
        assert shown in printed


@pytest.mark.parametrize("command", "".join(blocks(ROOT / "docs" / "cli.md", "sh")).splitlines())
def test_the_commands_run(command):
    assert main(shlex.split(command)[1:]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            words = (re.sub(r"[^\w -]", "", title.lower()) for title in headings)  # as GitHub does
            assert anchor in [each.replace(" ", "-") for each in words]


def test_the_op_reference_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "write_op_reference.py"))
    assert tool["PAGE"].read_text() == tool["text"](), "run tools/write_op_reference.py"
