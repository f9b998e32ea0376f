import asyncio
import gc
import os
import subprocess

import pytest

from flyology_scapy.capture.events import decode_event
from flyology_scapy.errors import DamagedCapture, FlysharkError
from flyology_scapy.protocol.frame import decode
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Kind, Role, Sender
from flyology_wireshark import read_frames, reader
from tests.support import CAPTURES, tool
from tests.wireshark import inputs

UPGRADE = CAPTURES / "real" / "upgrade_promote.pcapng"


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """Each tshark that the test starts. None may outlive it."""
    tool("tshark")
    processes = []

    class Recorded(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            processes.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    yield processes
    assert [process for process in processes if process.returncode is None] == []


def test_frames_and_events_come_back_as_they_were_written(tmp_path):
    records = list(inputs.apart([inputs.records_of(UPGRADE), *inputs.awkward()]))
    seen = list(read_frames(inputs.write(tmp_path / "a b'-.pcapng", records), events=True))
    assert [(each.time_ns, each.sender, each.event or each.frame) for each in seen] == [
        (r.time_ns, r.sender, decode_event(r.data) if r.is_event else decode(r.data)[1]) for r in records
    ]


def test_a_filter_inside_a_running_event_loop():
    async def read():
        return list(read_frames(UPGRADE, "flyology.kind == Provision", two_passes=True))

    first, second = asyncio.run(read())
    assert (first.frame.kind, first.payload.role) == (Kind.Provision, Role.Canary_Safe)
    assert (second.sender, second.phase, second.channel) == (Sender.Coordinator, Phase.Provisioning, 2)
    assert (first.number, first.response_in, first.packet.flyology.sequence) == (4, 9, "2")


def test_a_dropped_reader_ends_its_tshark(tmp_path, started):
    frames = read_frames(inputs.write(tmp_path / "long.pcapng", inputs.records_of(UPGRADE) * 100))
    next(frames)
    assert started[0].poll() is None
    del frames
    gc.collect()
    assert started[0].returncode is not None


def test_a_cut_file_gives_its_frames_and_then_says_so(tmp_path):
    (cut := tmp_path / "cut.pcapng").write_bytes(UPGRADE.read_bytes()[:-10])
    seen = []
    with pytest.raises(DamagedCapture, match=r"cut\.pcapng.*cut short"):
        seen.extend(read_frames(cut))
    assert len(seen) == 26


def test_the_users_own_wireshark_changes_nothing(tmp_path, monkeypatch):
    (plugins := tmp_path / ".local/lib/wireshark/plugins").mkdir(parents=True)
    (plugins / "stale.lua").write_text('Proto("flyology", "Flyology")')
    monkeypatch.setitem(os.environ, "HOME", str(tmp_path))
    assert len(list(read_frames(UPGRADE))) == 26


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("this is not Lua", "the plugin did not load: Lua: .*syntax error"),
        ("", "the plugin did not load: it ran no Lua script"),
        (
            'p = Proto("flyology", "F") function p.dissector() error("broken") end',
            "packet 2: the plugin failed.*broken",
        ),
    ],
    ids=["unparsable", "not run", "throws"],
)
def test_a_broken_plugin_is_named(tmp_path, monkeypatch, script, cause):
    (plugin := tmp_path / "broken.lua").write_text(script)
    monkeypatch.setattr(reader, "PLUGIN", plugin)
    with pytest.raises(FlysharkError, match=cause):
        list(read_frames(UPGRADE))


def test_other_causes_are_named(tmp_path, monkeypatch):
    with pytest.raises(FlysharkError, match=r"absent\.pcapng.*doesn't exist"):
        list(read_frames(tmp_path / "absent.pcapng"))
    with pytest.raises(FlysharkError, match=r"flyology\.knd"):
        list(read_frames(UPGRADE, "flyology.knd == 1"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FlysharkError, match="tshark: not found; install"):
        read_frames(UPGRADE)
