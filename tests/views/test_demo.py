"""The demo, as a newcomer runs it."""

import re
import shlex
import subprocess
import sys
import zipfile

from flyology_scapy import check
from tests.support import ROOT, flyshark


def test_it_shows_what_the_commands_that_it_names_show(tmp_path):
    result = flyshark("demo", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    folder = tmp_path / "flyshark-demo"
    assert sorted(path.name for path in folder.iterdir()) == [
        "recording.strace.gz",
        "report.html",
        "upgrade.pcapng",
    ]
    assert "worker-1 of image 2 raised PROGRAM_ERROR" in result.stdout
    assert "worker-1 of image 2 raised PROGRAM_ERROR" in (folder / "report.html").read_text()
    assert check(folder / "upgrade.pcapng").transactions[1].blamed_tasks
    written = (folder / "upgrade.pcapng").read_bytes()
    tour = result.stdout.partition("Next")[0]
    steps = re.findall(r"\$ flyshark (.*)\n +(?=(.*))", tour)
    assert [step[0].split()[0] for step in steps] == ["check", "replay", "simulate", "check", "explore"]
    for command, shown in steps:
        printed = flyshark(*shlex.split(command), cwd=tmp_path).stdout
        assert shown in printed or shown.startswith("$")
    assert (folder / "upgrade.pcapng").read_bytes() == written


def test_it_changes_no_file_and_a_second_run_adds_none(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    (tmp_path / "upgrade.pcapng").symlink_to("elsewhere")
    for _ in range(2):
        assert "report-2.html" in flyshark("demo", "-o", tmp_path).stdout
        assert len(list(tmp_path.iterdir())) == 5
    assert (tmp_path / "report.html").read_text() == "mine"
    result = flyshark("demo", "-o", tmp_path / "report.html")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)


def test_the_wheel_has_the_templates_and_the_recording(tmp_path):
    build = f"import hatchling.build as b; b.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    suffixes = (".html", ".css", ".js", ".tcss", ".gz")
    data = {str(path.relative_to(ROOT)) for path in ROOT.glob("flyshark/**/*") if path.suffix in suffixes}
    assert "flyshark/data/recording.strace.gz" in data
    assert data <= set(zipfile.ZipFile(wheel).namelist())
