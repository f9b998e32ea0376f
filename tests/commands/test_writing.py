"""Every command that writes, when writing goes wrong, and under an old locale."""

import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from flyology_scapy.files import SCRIPT_HEAD
from tests.support import CAPTURES, FLYSHARK, ROOT, flyshark

# With -B, since a full disk would leave its bytecode cut short.
AGENT = [sys.executable, "-B", "-I", "-S", ROOT / "tests" / "real" / "planted_agent.py"]
CAPTURE = CAPTURES / "real" / "upgrade_promote.pcapng"
OUT = object()
FILE_WRITERS = {
    "convert": ("convert", CAPTURE, "-w", OUT),
    "report": ("report", CAPTURE, "-o", OUT),
    "expect": ("check", CAPTURE, "--update", "--expect", OUT),
    "simulate": ("simulate", "healthy-upgrade", "-w", OUT),
    "replay": ("replay", CAPTURE, "-w", OUT),
    "scenario": ("replay", CAPTURE, "--scenario", OUT),
    "stand-in": ("replay", "--as-agent", CAPTURE, "--write-wrapper", OUT),
    "tap": ("tap", "-w", "tapped.pcapng", "--write-wrapper", OUT, "--", *AGENT),
    "run": ("run", "cancel-prepared", "-w", OUT, "--", *AGENT),
    "junit": ("conform", "-k", "Active/eof", "--junit", OUT, "--", *AGENT),
}
FOLDER_WRITERS = {
    "demo": ("demo", "-o", OUT),
    "explore": ("explore", "--runs", 20, "-o", OUT),
    "conform": ("conform", "-k", "Active/sequence:skip", "-o", OUT, "--", *AGENT, "allows-gaps"),
    "fuzz": ("fuzz", "--cases", 1, "--jobs", 1, "-o", OUT, "--", *AGENT),
    "wireshark": ("wireshark", "install", "--no-colours", "--folder", OUT),
}
WRITERS = FILE_WRITERS | FOLDER_WRITERS
PRINTERS = {
    "check": ("check", CAPTURE),
    "dissect": ("dissect", CAPTURE, "-V"),
    "convert": ("convert", CAPTURE, "-w", "-"),
    "report": ("report", CAPTURE, "-o", "-"),
    "decode": ("decode", "00"),
    "simulate": ("simulate", "healthy-upgrade"),
    "replay": ("replay", CAPTURE),
    "explore": ("explore", "--runs", 1),
    "conform": ("conform", "-k", "Active/eof", "--", *AGENT),
}
# What these take for an output of their own, and so may replace.
OWN_FILES = {"expect": '{"transactions": [], "findings": []}', "stand-in": SCRIPT_HEAD, "tap": SCRIPT_HEAD}


def writing(name, target, folder, **options):
    return flyshark(*(target if word is OUT else word for word in WRITERS[name]), cwd=folder, **options)


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))


def assert_one_line(result, *parts):
    status = 1 if "allows-gaps" in result.args else 2  # a failure that conform has found outranks its capture
    assert (result.returncode, result.stderr.count("\n")) == (status, 1), result.stderr
    assert all(part in result.stderr for part in parts), result.stderr


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_is_one_line_and_damages_nothing(name, tmp_path):
    earlier = tmp_path / "out" if name in FILE_WRITERS else tmp_path / "out" / "earlier"
    earlier.parent.mkdir(exist_ok=True)
    earlier.write_text(content := OWN_FILES.get(name, "earlier"))
    no_bytecode = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    result = writing(name, "out", tmp_path, preexec_fn=fill_the_disk, env=no_bytecode)
    assert_one_line(result, "cannot write: File too large")
    assert earlier.read_text() == content
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size] == [earlier]


@pytest.mark.parametrize("name", WRITERS)
def test_a_folder_that_cannot_be_written_is_one_line(name, tmp_path):
    (tmp_path / "blocked").touch()  # permissions would not stop root
    assert_one_line(writing(name, "blocked/out", tmp_path), "blocked")


@pytest.mark.parametrize("name", WRITERS)
def test_spaces_and_accents_in_a_path_under_an_ascii_locale(name, tmp_path):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    (folder := tmp_path / "été 2027").mkdir()
    result = writing(name, folder / "résumé 1", folder, env=ascii_only)
    assert result.returncode == (name == "conform") and "Traceback" not in result.stderr, result.stderr
    assert (folder / "résumé 1").exists()


@pytest.mark.parametrize("name", PRINTERS)
def test_a_closed_pipe_is_silent_and_a_full_stdout_is_one_line(name, tmp_path):
    def printing_to(stdout):
        return flyshark(
            *PRINTERS[name], cwd=tmp_path, capture_output=False, stdout=stdout, stderr=subprocess.PIPE
        )

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        result = printing_to(closed)
    assert (result.returncode, result.stderr) == (141, "")
    with open("/dev/full", "w") as full:
        assert_one_line(printing_to(full), "No space left")


@pytest.mark.parametrize("name", ["convert", "report", "expect", "replay", "scenario"])
def test_ctrl_c_leaves_the_earlier_file(name, tmp_path):
    (earlier := tmp_path / "out").write_text("earlier")
    os.mkfifo(source := tmp_path / "source")
    words = [{OUT: earlier, CAPTURE: source}.get(word, word) for word in WRITERS[name]]
    with (
        subprocess.Popen([*FLYSHARK, *words], stderr=subprocess.PIPE, text=True) as process,
        open(source, "wb", buffering=0) as pipe,  # it opens once the command is reading
    ):
        pipe.write(CAPTURE.read_bytes())
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("flyshark: interrupted\n", 130)
    assert (earlier.read_text(), sorted(tmp_path.iterdir())) == ("earlier", [earlier, source])


@pytest.mark.parametrize("name", OWN_FILES)
@pytest.mark.parametrize(
    "content", [CAPTURE.read_bytes(), b"#!/bin/sh\nexec ./server\n"], ids=["binary", "script"]
)
def test_an_image_or_a_capture_is_not_taken_for_an_earlier_output(name, content, tmp_path):
    (out := tmp_path / "out").write_bytes(content)
    assert_one_line(writing(name, "out", tmp_path), "out: is not", "choose another name")
    assert (out.read_bytes(), list(tmp_path.iterdir())) == (content, [out])
    out.write_bytes(b"")
    assert [writing(name, "out", tmp_path).returncode for _ in range(2)] == [0, 0]


def test_convert_says_what_it_wrote_of_a_cut_file(tmp_path):
    (tmp_path / "cut").write_bytes(CAPTURE.read_bytes()[:1500])
    result = flyshark("convert", "cut", "-w", "out", cwd=tmp_path)
    written = flyshark("dissect", tmp_path / "out").stdout.count("\n")
    assert_one_line(result, "cut short", f"; wrote {written} packets to out")
