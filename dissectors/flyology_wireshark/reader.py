"""Read a capture through tshark, the plugin and pyshark.

pyshark parses the packets, but does not start tshark. Its FileCapture needs an event loop to itself, cannot
keep a stale installed plugin out, and can leave tshark running.
"""

import os
import re
import subprocess
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

from flyology_scapy.capture.events import Event, decode_event
from flyology_scapy.errors import DamagedCapture, FlysharkError
from flyology_scapy.files import StrPath
from flyology_scapy.protocol.frame import Authority, Frame
from flyology_scapy.protocol.payloads import Payload, decode_payload
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Kind, Sender, Status
from flyology_wireshark.installer import PLUGIN
from flyology_wireshark.tshark import complaint, find_tshark

# With these, Wireshark finds Flyology on any port, and in segments that came out of order.
TCP_OPTIONS = ("-o", "tcp.try_heuristic_first:TRUE", "-o", "tcp.reassemble_out_of_order:TRUE")
_PERSONAL_FOLDERS = ("HOME", "APPDATA", "XDG_CONFIG_HOME", "WIRESHARK_CONFIG_DIR")
_NO_SUCH_PROTOCOL = re.compile('"?flyology"? is (neither|not)')
_NOT_LOADED = "it ran no Lua script: it lacks Lua, or runs as root, where newer releases load none"
_LACKS_SEGMENTS = (
    "the capture lacks TCP bytes, and tshark may give no later frame of that direction; "
    'to read on, pass options=["-o", "tcp.reassemble_out_of_order:FALSE"]'
)


@dataclass(frozen=True)
class WiresharkFrame:
    """A frame or an event, as Wireshark saw it. What it lacks is None."""

    number: int
    time_ns: int
    sender: Sender
    channel: int | None
    phase: Phase | None
    status: Status | None
    frame: Frame | None  # if it decodes
    payload: Payload | None  # if it is typed, and decodes
    event: Event | None
    rule: str | None
    message: str | None  # of the finding
    request_in: int | None
    response_in: int | None
    response_time_ns: int | None
    fields: Mapping[str, Any] = field(repr=False)  # by full name; times are nanoseconds
    packet: Any = field(repr=False, compare=False)  # pyshark's


def read_frames(
    path: StrPath,
    display_filter: str | None = None,
    *,
    events: bool = False,
    two_passes: bool = False,
    options: Sequence[str] = (),
    tshark: StrPath = "tshark",
) -> Generator[WiresharkFrame, None, None]:
    """tshark ends with the iteration, or when the generator is closed or dropped. `options` are its own.

    Raises FlysharkError; for a damaged file DamagedCapture, after every frame before the damage.
    """
    layers = ("flyology", "flyology_event") if events else ("flyology",)
    # A filter that names our protocol also makes tshark fail at once if the plugin is not there.
    wanted = " || ".join([*layers, '(tcp && _ws.expert.message matches "^capture.hole")'])
    wanted = f"({wanted}) && ({display_filter})" if display_filter and display_filter.strip() else wanted
    command = [find_tshark(tshark), "-n", "-l", "-X", f"lua_script:{PLUGIN}", *TCP_OPTIONS, *options]
    command += ["-2"] * two_passes + [
        "-T",
        "pdml",
        "-Y",
        f"({wanted}) || _ws.lua.error",
        "-r",
        os.fspath(path),
    ]
    return _frames(command, os.fspath(path), layers)


def _frames(command: list[str], name: str, layers: Sequence[str]) -> Generator[WiresharkFrame, None, None]:
    with TemporaryDirectory() as home, TemporaryFile() as stderr:
        # An installed plugin would win over ours, and the user's preferences would change the answers.
        environment = os.environ | dict.fromkeys(_PERSONAL_FOLDERS, home)
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=environment) as tshark:
            try:
                for packet in _packets(tshark.stdout or ()):
                    yield from _frames_in(packet, name, layers)
                tshark.wait()
            finally:
                tshark.kill()
        _raise_failure(command[0], name, tshark.returncode, stderr)


def _packets(lines: Iterable[bytes]) -> Iterator[Any]:
    from pyshark.tshark.output_parser.tshark_xml import packet_from_xml_packet

    xml: list[bytes] = []
    for line in lines:
        if xml or line.startswith(b"<packet>"):
            xml.append(line)
        if line.startswith(b"</packet>"):
            yield packet_from_xml_packet(b"".join(xml))
            xml = []


def _raise_failure(program: str, name: str, status: int, stderr: IO[bytes]) -> None:
    stderr.seek(0)
    cause = complaint(stderr.read())
    if cause.startswith("Lua"):
        raise FlysharkError(f"{program}: the plugin did not load: {cause}")
    if status and _NO_SUCH_PROTOCOL.match(cause):
        raise FlysharkError(f"{program}: the plugin did not load: {_NOT_LOADED}")
    if status:
        is_damaged = "cut short" in cause or "damaged or corrupt" in cause
        error = DamagedCapture if is_damaged else FlysharkError
        raise error(f"{name}: tshark: {cause or f'ended with status {status}'}")


def _frames_in(packet: Any, name: str, layers: Sequence[str]) -> Iterator[WiresharkFrame]:
    for layer in packet.layers:
        if (failure := layer._all_fields.get("_ws.lua.error")) is not None:
            raise FlysharkError(f"{name}: packet {packet.number}: the plugin failed: {failure.showname}")
        if layer.layer_name not in layers and "flyology.expert.capture.hole" in layer._all_fields:
            warnings.warn(f"{name}: packet {packet.number}: {_LACKS_SEGMENTS}", stacklevel=3)
    return (_typed(packet, layer) for layer in packet.layers if layer.layer_name in layers)


def _nanoseconds(seconds: str) -> int:
    return int(Decimal(seconds).scaleb(9))


def _values(layer: Any) -> Iterator[tuple[str, Any]]:
    from flyology_scapy.analysis.dissection.fields import FIELDS, Type

    for name, found in layer._all_fields.items():  # its public names drop the prefixes that tell ours apart
        if known := FIELDS.get(name):
            if known.type is Type.bytes:
                yield name, bytes.fromhex(found.raw_value)
            else:
                readers: dict[Type, Any] = {Type.text: str, Type.seconds: _nanoseconds}
                yield name, readers.get(known.type, int)(found.show)


def _event(layer: Any, values: Mapping[str, Any]) -> Event | None:
    """From its bytes, since its text fields are escaped."""
    data = b""
    for name in values:
        if name.startswith("flyology_event."):
            raw = bytes.fromhex(layer.get_field(name).raw_value or "")
            data += len(raw).to_bytes(2) + raw if isinstance(values[name], str) else raw
    return decode_event(data)


def _typed(packet: Any, layer: Any) -> WiresharkFrame:
    values = dict(_values(layer))

    def get(name: str, as_type: Any = int) -> Any:
        value = values.get(f"flyology.{name}")
        return None if value is None else as_type(value)

    frame = None
    if get("status") == Status.Decoded:
        authority = Authority._make(map(get, Authority._fields))
        frame = Frame(get("kind", Kind), authority, get("sequence"), get("payload", bytes) or b"")
    rule = get("rule", str)
    return WiresharkFrame(
        number=int(packet.number),
        time_ns=_nanoseconds(packet.sniff_timestamp),
        sender=get("sender", Sender),
        channel=get("channel"),
        phase=get("phase", Phase),
        status=get("status", Status),
        frame=frame,
        payload=decode_payload(frame.kind, frame.payload)[1] if frame else None,
        event=_event(layer, values),
        rule=rule,
        message=rule and layer.get_field("_ws.expert.message").show.removeprefix(f"{rule}: "),
        request_in=get("request_in"),
        response_in=get("response_in"),
        response_time_ns=get("response_time"),
        fields=values,
        packet=packet,
    )
