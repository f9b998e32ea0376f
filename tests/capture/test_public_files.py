"""Files that other tools wrote, against what Wireshark says of them."""

import json
from collections import Counter

import pytest

from flyology_scapy.capture.source import Capture
from tests.support import public_captures


def nanoseconds(text):
    return int((text or "0").replace(".", ""))


@pytest.mark.parametrize("chunk_bytes", [1 << 20, 1001])
def test_every_public_file_reads_as_in_wireshark(chunk_bytes):
    folder = public_captures()
    expectations = json.loads((folder / "expected.json").read_text())
    assert len(expectations) == 86
    for name, expected in expectations.items():
        packets = list(Capture(folder / name, chunk_bytes=chunk_bytes).raw_packets())
        times = [packet.time_ns for packet in packets] or [0]
        assert Counter(str(packet.link_type) for packet in packets) == expected["link_types"], name
        assert sum(len(packet.data) for packet in packets) == expected["captured_bytes"], name
        assert times[0] == nanoseconds(expected["first_time"]), name
        assert times[-1] == nanoseconds(expected["last_time"]), name

        capture = Capture(folder / name, chunk_bytes=chunk_bytes)
        assert list(capture) == [], name
        assert (capture.packets, capture.first_time_ns) == (expected["packets"], times[0]), name
