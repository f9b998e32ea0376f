"""Generated filters select the same packets in flyshark and in Wireshark."""

import os
import random
from collections import defaultdict

import pytest

from flyology_scapy.analysis.dissection import FIELDS, Dissection
from flyology_scapy.analysis.dissection.fields import Group, Type
from flyology_scapy.analysis.dissection.printing import seconds
from flyology_scapy.analysis.filters import DisplayFilter
from tests.capture.tcp_builder import over_tcp, write_pcap
from tests.support import CAPTURES
from tests.wireshark import inputs
from tests.wireshark.running import LOAD, release, tshark

COUNT = 5000 if os.environ.get("HYPOTHESIS_PROFILE") == "deep" else 400
RELATIONS = ["==", "eq", "!=", "ne", "===", "!==", "<", "lt", "<=", "le", ">", "gt", ">=", "ge"]
PATTERNS = ["^s", "FAIL", r"\\d+$", "e.*e", "(gap|proof)", "[a-f]{2}", r"\\\\x", "^$", r"\\bin\\b"]

# A listener for each filter, so that one run of tshark tests them all.
LISTENERS = """
local path, late = ..., Proto("late", "Runs after the plugin's fields are registered")
listeners = { Listener.new("frame", "frame") }
function late.init()
  if listeners[2] then return end
  for filter in io.lines(path) do
    local listener, index = Listener.new("frame", filter), #listeners - 1
    function listener.packet(pinfo) print(index, pinfo.number) end
    listeners[#listeners + 1] = listener
  end
end
"""


class Filters:
    """Their values are taken from the capture, so that they select some packets and not others."""

    def __init__(self, batch):
        self.chance = random.Random(1)
        # Later releases give `not in` and the order of bytes other meanings, and the first packet no delta.
        unlike = () if release() == (4, 0) else ("frame.time_delta",)
        self.memberships = ["in", "not in"] if release() == (4, 0) else ["in"]
        self.byte_relations = RELATIONS if release() == (4, 0) else RELATIONS[:6]
        fields = [f for f in FIELDS.values() if f.type is not Type.date and not f.name.startswith("_ws")]
        fields = [f for f in fields if f.name not in unlike]
        self.values = {f: values for f in fields if (values := batch.column(f).values.tolist())}
        self.integers = [f for f in self.values if f.type is Type.unsigned and f.group is not Group.packet]

    def literal(self, field):
        pick, value = self.chance.choice, self.chance.choice(self.values[field])
        if field.type is Type.seconds:
            return seconds(value)
        if field.type is Type.text:
            return self.quoted(value)
        if field.type is Type.bytes:
            return value[: pick([2, 32, 64])].hex(":") if len(value) > 1 else f"0x{value.hex()}"
        value = min(max(value + pick([0, 0, 1, -1]), 0), 256**field.size - 1)
        names = [member.name for member in field.names or () if member == value]
        return pick([str(value), hex(value), f"0{value:o}", *(f'"{name}"' for name in names), *names])

    @staticmethod
    def quoted(text):
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'

    def test(self):
        pick = self.chance.choice
        field = pick(list(self.values))
        name, way = field.name, self.chance.randrange(8)
        if field.type is Type.protocol:
            return pick([name, f'{name} contains "FLYU"', f"{name} contains 00:11"])
        if way == 0:
            return name
        if way < 4 and field.type is Type.text:
            part = pick(self.values[field])[pick([0, 1, 3]) :][:4] or "a"
            return pick([f"{name} contains {self.quoted(part)}", f'{name} matches "{pick(PATTERNS)}"'])
        if way < 3 and field.type is Type.bytes:
            return f"{name} contains {pick(['00:01', '1f:00', '00:00:00'])}"
        if way == 1 and field.type is Type.unsigned:
            low, high = sorted(pick(self.values[field]) for _ in range(2))
            return f"{name} {pick(self.memberships)} {{{self.literal(field)}, {low}..{high}}}"
        if way == 2 and field in self.integers:
            return f"{name} {pick(RELATIONS)} {pick([f for f in self.integers if f.size == field.size]).name}"
        relation = pick(self.byte_relations if field.type is Type.bytes else RELATIONS)
        return f"{pick(['', '', '', 'any ', 'all '])}{name} {relation} {self.literal(field)}"

    def filter(self, depth=2):
        pick = self.chance.choice
        match self.chance.randrange(5) if depth else 0:
            case 0 | 1:
                return self.test()
            case 2:
                return pick(["not {}", "!({})"]).format(self.filter(depth - 1))
        both = f"{self.filter(depth - 1)} {pick(['and', '&&', 'or', '||'])} {self.filter(depth - 1)}"
        return pick([both, f"({both})"])


def _tagged(folder):
    names = ["real/failure_texts", "simulated/worker-raises-in-canary", "malformed/sequence.gap"]
    stories = [*(inputs.records_of(CAPTURES / f"{name}.pcapng") for name in names), *inputs.awkward()]
    return inputs.write(folder / "tagged.pcapng", inputs.apart(stories))


def _several_frames_a_packet(folder):
    segments = over_tcp(inputs.records_of(CAPTURES / "real" / "cancel_canary.pcapng"), acks=False)
    return write_pcap(folder / "tcp.pcap", inputs.on_free_ports(inputs.coalesced(segments)))


@pytest.mark.parametrize("make", [_tagged, _several_frames_a_packet])
def test_generated_filters_select_the_same_packets(tmp_path, make):
    path = make(tmp_path)
    batches = list(Dissection(path))
    generator = Filters(max(batches, key=len))
    filters = [generator.filter() for _ in range(COUNT)]
    (tmp_path / "filters").write_text("\n".join(filters), "utf-8")
    (tmp_path / "listeners.lua").write_text(LISTENERS)
    scripts = ("-X", f"lua_script:{tmp_path}/listeners.lua", "-X", f"lua_script2:{tmp_path}/filters")
    theirs = defaultdict(set)
    for line in tshark("-q", "-r", path, load=(*LOAD, *scripts)).splitlines():
        theirs[int(line.split()[0])].add(int(line.split()[1]))
    shown = {number for batch in batches for number in batch.batch.number.tolist()}
    differing, telling = [], 0
    for index, text in enumerate(filters):
        display_filter = DisplayFilter(text)
        ours = {number for batch in batches for number in display_filter.apply(batch).batch.number.tolist()}
        differing += [text] * (ours != theirs[index] & shown)
        telling += 0 < len(ours) < len(shown)
    assert sorted(differing, key=len)[:8] == []
    assert telling > COUNT / 2
