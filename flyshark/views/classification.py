"""One line for each classified frame, as text or as JSON."""

from json import dumps

from flyology_scapy.analysis.classify import Classification
from flyology_scapy.protocol.payloads import Payload, Proof, Provision
from flyology_scapy.protocol.wire import Kind, Status
from flyology_scapy.text import counted, shown, wire_text

# An enum's `name` is a property, which shows on a million lines.
_STATUS_NAMES = {status: status.name for status in Status}
_KIND_NAMES = {kind: kind.name for kind in Kind}
_FAILURE = Kind.Failure_Message


def _payload_fields(payload: Payload) -> dict[str, object]:
    if isinstance(payload, Provision):
        return payload._asdict() | {"digest": payload.digest.hex(), "role": payload.role.name}
    if isinstance(payload, Proof):
        return {"epoch": payload.epoch, "digest": payload.digest.hex()}
    return {"compensation": payload.name}


def json_line(result: Classification) -> str:
    """Only failure text needs escaping: the rest is digits and our own names."""
    _, status, header_status, frame, payload_status, payload = result
    line = f'{{"status":"{_STATUS_NAMES[status]}","header_status":"{_STATUS_NAMES[header_status]}"'
    if frame is None:
        return line + "}\n"
    kind, (coordinator, upgrade, candidate), sequence, data = frame
    line += (
        f',"kind":"{_KIND_NAMES[kind]}","coordinator":"{coordinator}","upgrade":"{upgrade}"'
        f',"candidate":"{candidate}","sequence":"{sequence}","length":{len(data)}'
    )
    if payload_status is not None:
        fields = {} if payload is None else _payload_fields(payload)
        members = "".join([f',"{name}":"{value}"' for name, value in fields.items()])
        line += f',"payload":{{"result":"{_STATUS_NAMES[payload_status]}"{members}}}'
    elif kind is _FAILURE:
        line += f',"text":{dumps(wire_text(data))},"text_hex":"{data.hex()}"'
    return line + "}\n"


def text_line(result: Classification) -> str:
    _, status, _, frame, payload_status, payload = result
    if frame is None:
        return f"{_STATUS_NAMES[status]}: {result.fault()}\n"
    kind, authority, sequence, data = frame
    line = f"Decoded: {_KIND_NAMES[kind]} authority={authority} sequence={sequence} length={len(data)}"
    if payload is not None:
        line += "".join([f" {name}={value}" for name, value in _payload_fields(payload).items()])
    elif payload_status is not None:
        line += f", but its payload is {_STATUS_NAMES[payload_status]}: {result.fault()}"
    elif kind is _FAILURE:
        line += f' text="{shown(data)}"'
    elif data:
        fate = "an agent refuses" if kind is Kind.Expect_Capability else "a peer ignores"
        line += f" ({fate} the {counted(len(data), 'byte')} of payload on this kind)"
    return line + "\n"
