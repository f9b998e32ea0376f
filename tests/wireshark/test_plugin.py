"""The plugin's tables, its installer, and watching a capture live."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest

from flyology_scapy.analysis.dissection.fields import Type
from flyology_scapy.analysis.dissection.tree import RECORD_FIELDS
from flyology_scapy.capture.exported_pdu import FILE_HEADER, packet_block
from flyology_wireshark import COLOURING_RULES, PLUGIN
from flyology_wireshark.tables import TABLES, lua_tables
from tests.support import CAPTURES, flyshark, tool
from tests.wireshark import inputs
from tests.wireshark.running import LOAD, at_home, fields, run_tshark, tshark

FAILED = CAPTURES / "real" / "prepare_raises.pcapng"
INSTALLED = ".local/lib/wireshark/plugins/flyology.lua"
COLOURS = ".config/wireshark/colorfilters"


def wireshark(home, *arguments):
    tool("tshark")
    return flyshark("wireshark", *arguments, env=at_home(home))


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_tables_are_current():
    assert TABLES.read_text("utf-8") == lua_tables(), "run: python -m flyology_wireshark.tables"


def test_the_printed_path_loads_and_findings_are_expert_infos():
    script = "lua_script:" + flyshark("wireshark", "path").stdout.rstrip("\n")
    gap = CAPTURES / "malformed" / "sequence.gap.pcapng"
    shown = tshark("-r", gap, "-Y", "flyology.expert.sequence.gap", "-z", "expert", load=("-X", script))
    assert "[error: sequence.gap]" in shown.splitlines()[0]
    assert "Errors (1)" in shown
    assert "sequence.gap: the " in shown


def test_install_colours_packets_and_uninstall_leaves_nothing(tmp_path):
    assert wireshark(tmp_path, "install").returncode == 0
    assert set(files_in(tmp_path)) == {INSTALLED, COLOURS}
    assert b"@Bad TCP@" in (tmp_path / COLOURS).read_bytes()
    registered = tshark("-G", "fields", load=(), home=tmp_path)
    assert [
        f.name for f in RECORD_FIELDS if f.type is not Type.protocol and f"\t{f.name}\t" not in registered
    ] == []
    names = [
        "real/prepare_raises",
        "real/cancel_prepared",
        "malformed/sequence.gap",
        "malformed/capture.unreadable_event",
    ]
    merged = b"".join((CAPTURES / f"{name}.pcapng").read_bytes() for name in names)
    # The same release may be both installed and named with -X.
    shown = tshark("-r", "-", "--color", *fields("frame.coloring_rule.name"), home=tmp_path, input=merged)
    assert set(shown.splitlines()) == {
        rule.split("@")[1] for rule in COLOURING_RULES.read_text().splitlines()
    }
    assert wireshark(tmp_path, "uninstall").returncode == 0
    assert files_in(tmp_path) == {}


def test_the_users_colouring_rules_survive(tmp_path):
    own = b"# mine\r\n@Flyology: mine@flyology@[0,0,0][1,1,1]\n!@caf\xe9@tcp@[0,0,0][1,1,1]"
    (colours := tmp_path / COLOURS).parent.mkdir(parents=True)
    colours.write_bytes(own)
    wireshark(tmp_path, "install")
    assert colours.read_bytes() == COLOURING_RULES.read_bytes() + own
    colours.write_bytes(switched_off := b"!" + colours.read_bytes())
    wireshark(tmp_path, "install")
    assert colours.read_bytes() == switched_off
    wireshark(tmp_path, "uninstall")
    assert files_in(tmp_path) == {COLOURS: own}


@pytest.mark.parametrize("action", ["install", "uninstall"])
def test_a_plugin_that_is_not_ours_is_left_alone(tmp_path, action):
    (tmp_path / "flyology.lua").write_bytes(b"-- my own")
    result = flyshark("wireshark", action, "--folder", tmp_path)
    assert (result.returncode, files_in(tmp_path)) == (2, {"flyology.lua": b"-- my own"})
    assert "flyshark did not install this file" in result.stderr


def test_without_tshark_install_asks_for_a_folder(tmp_path):
    result = flyshark("wireshark", "install", env=at_home(tmp_path) | {"PATH": str(tmp_path)})
    assert (result.returncode, files_in(tmp_path)) == (2, {})
    assert "tshark: not found" in result.stderr
    assert "--folder" in result.stderr


def test_a_stale_or_partial_copy_says_what_to_do(tmp_path):
    installed = tmp_path / INSTALLED
    assert flyshark("wireshark", "install", "--folder", installed.parent).returncode == 0
    installed.write_text(installed.read_text().replace("Flyology-event", "Older"))
    assert b"is another release" in run_tshark(*LOAD, "-r", FAILED, home=tmp_path).stderr
    shutil.copy(PLUGIN, installed)
    assert b"run: flyshark wireshark install" in run_tshark("-r", FAILED, home=tmp_path).stderr


def test_each_packet_of_a_live_capture_is_shown_as_it_comes(tmp_path):
    command = [tool("tshark"), *LOAD, "-l", "-r", "-", *fields("flyology.phase")]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, env=at_home(tmp_path), bufsize=0, **pipes) as live, ExitStack() as cleanup:
        cleanup.callback(live.kill)
        live.stdin.write(FILE_HEADER + b"".join(map(packet_block, inputs.records_of(FAILED)[:19])))
        assert [live.stdout.readline() for _ in range(19)][-2:] == [b"2\n", b"14\n"]
