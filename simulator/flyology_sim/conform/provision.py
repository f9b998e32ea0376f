"""Take a provision from a capture."""

from flyology_scapy.capture.source import Capture
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.frame import Authority, decode
from flyology_scapy.protocol.payloads import Provision, decode_payload
from flyology_scapy.protocol.wire import Kind, Status


def provision_in(path: str) -> Provision:
    """The last one with which an agent became ready, or else prepared, or else the last one."""
    given: dict[Authority, Provision] = {}
    last: dict[Kind, Provision] = {}
    for batch in Capture(path):
        for record in batch:
            status, frame = decode(record.data)
            if record.is_event or status is not Status.Decoded:
                continue
            if isinstance(payload := decode_payload(frame.kind, frame.payload)[1], Provision):
                given[frame.authority] = payload
            if frame.authority in given:
                last[frame.kind] = given[frame.authority]
            if frame.kind is Kind.Ready_Message:
                given.pop(frame.authority, None)
    for kind in (Kind.Ready_Message, Kind.Prepared_Message, Kind.Provision):
        if kind in last:
            return last[kind]
    raise FlysharkError(f"{path}: holds no valid Provision")
