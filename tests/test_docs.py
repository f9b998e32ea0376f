"""The manual's examples run, its links lead somewhere, and its tables are the code's."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.make_docs import refreshed
from tests.support import CAPTURES, ROOT, flyshark, tool

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def transcripts(page):
    """Each shown command that needs only the stored captures, with the output shown for it."""
    for block in blocks(page, "console"):
        for command, output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.replace("\\\n", ""), re.M):
            reads_a_fixture = re.match(r"flyshark (check|dissect|convert|report|replay) .*captures/", command)
            if reads_a_fixture and not re.search(r" -- |[|<>*]|--follow|--as-agent", command):
                yield shlex.split(command, comments=True)[1:], output


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "captures").symlink_to(CAPTURES)
    return tmp_path


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, folder):
    code = "\n".join(blocks(page, "python"))
    if "flyology_wireshark" in code:
        tool("tshark")
    (folder / "example.py").write_text(code)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(
        [sys.executable, "example.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(transcripts(page))], ids=lambda page: page.name
)
def test_commands_print_what_is_shown(page, folder):
    for arguments, shown in transcripts(page):
        result = flyshark(*arguments, cwd=folder)
        assert result.returncode in (0, 1) or shown.startswith("flyshark: "), result.stderr
        printed = " ".join((result.stdout + result.stderr).split())
        for part in re.split(r"\n|\.\.\.|…", shown):
            assert " ".join(part.split()) in printed


@each_page
def test_links_lead_somewhere_and_tables_are_current(page):
    text = page.read_text()
    assert [
        link for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text) if not (page.parent / link).exists()
    ] == []
    assert refreshed(text) == text, "run: python -m tests.make_docs"
