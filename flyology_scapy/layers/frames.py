"""The frame and its payloads."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, ClassVar

from scapy.config import conf
from scapy.fields import AnyField, Field, StrField
from scapy.packet import Packet, Padding, Raw, bind_top_down

from flyology_scapy.layers.fields import _FixedLayer, _Layer, wire_field, wire_fields
from flyology_scapy.protocol.frame import Authority, Frame, decode, encode
from flyology_scapy.protocol.replies import is_reply
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import (
    AUTHORITY_BYTES,
    COMPENSATION,
    HEADER,
    HEADER_LENGTH,
    INTEGER_CODES,
    MAGIC,
    MAGIC_NUMBER,
    MAXIMUM_FRAME,
    PAYLOADS,
    PROOF,
    PROVISION,
    Kind,
    Status,
)

# Scapy recurses once or more for each layer of a packet, so further frames stay in a FlyologyMoreFrames.
MAXIMUM_STACKED_FRAMES = 100

_LENGTH = HEADER.by_name["length"]


class _Measured(int):
    """A dissected length that was right. It stays right when the payload is edited."""


class LengthField(Field[Any, int]):
    def i2h(self, pkt: Any, x: Any) -> Any:
        return len(pkt.payload_bytes()) if type(x) is _Measured else x

    def i2m(self, pkt: Any, x: Any) -> Any:
        return len(pkt.payload_bytes()) if x is None else self.i2h(pkt, x)


class Flyology(_FixedLayer):
    """One frame. Frames that follow it in the same bytes are further Flyology layers."""

    name = "Flyology"
    layout = HEADER
    fields_desc: ClassVar[list[AnyField]] = [
        LengthField(field.name, None, INTEGER_CODES[field.size]) if field is _LENGTH else wire_field(field)
        for field in HEADER.fields
    ]

    @classmethod
    def dispatch_hook(cls, _pkt: bytes = b"", *args: Any, **kwargs: Any) -> type[Packet]:
        return Raw if 0 < len(_pkt or b"") < HEADER_LENGTH else cls

    @classmethod
    def from_frame(cls, frame: Frame) -> "Flyology":
        return cls(encode(frame))

    def to_frame(self) -> Frame:
        """This frame alone, whatever follows it. Raises ValueError, with the status, unless it decodes."""
        status, frame = decode(bytes(next(frames_of(self))))
        if status is not Status.Decoded:
            raise ValueError(f"this frame does not decode: {status.name}")
        return frame

    def payload_bytes(self) -> bytes:
        """This frame's own payload: no padding, and none of the frames that follow."""
        return b"".join(layer.self_build() for layer in _own_layers(self))

    def dissect(self, s: bytes) -> None:
        rest = self.do_dissect(bytes(s))
        fields = self.fields
        length = fields["length"]
        # Without the magic, the length is no more than two bytes of junk.
        end = length if fields["magic"] == MAGIC_NUMBER else len(rest)
        payload, rest = rest[:end], rest[end:]
        if len(payload) == length:
            fields["length"] = _Measured(length)
        self.do_dissect_payload(payload)
        if rest:
            self._dissect_rest(rest)

    def _dissect_rest(self, rest: bytes) -> None:
        frames = list(takewhile(lambda piece: piece.startswith(MAGIC), StreamDecoder().feed(rest)))
        if frames:
            self.add_payload(stacked(frames, MAXIMUM_STACKED_FRAMES - 1))
        if (padding := rest[sum(map(len, frames)) :]) and conf.padding:
            self.add_payload(Padding(padding))

    def guess_payload_class(self, payload: bytes) -> type[Packet]:
        kind = self.getfieldval("kind")
        if kind == Kind.Failure_Message:
            return FlyologyFailure
        layer = _PAYLOAD_LAYERS.get(kind)
        if layer is None:
            return super().guess_payload_class(payload)
        return layer if len(payload) == layer.layout.size else Raw

    def do_build(self) -> bytes:
        # A random payload is drawn once, before it is measured.
        settled = next(iter(self)) if self.payload and not self.payload.explicit else self
        return Packet.do_build(settled)

    def self_build(self) -> bytes:
        length = self.fields.get("length")
        if type(length) is _Measured and length != len(self.payload_bytes()):
            self.raw_packet_cache = None
        return super().self_build()

    def describe(self) -> str:
        authority = "/".join(map(self.shown, Authority._fields))
        text = f"Flyology {self.shown('kind')} {authority} #{self.shown('sequence')}"
        if self.raw_packet_cache:
            status, _ = decode(self.self_build() + self.payload_bytes())
            if status is not Status.Decoded:
                return f"{text} [{status.name}]"
        return text

    def hashret(self) -> bytes:
        return self.self_build()[AUTHORITY_BYTES]

    def answers(self, other: Packet) -> int:
        return any(
            is_reply(self.kind, command.kind) and self.hashret() == command.hashret()
            for command in other.iterpayloads()
            if isinstance(command, Flyology)
        )

    @classmethod
    def tcp_reassemble(cls, data: bytes, metadata: object, session: object) -> Packet | None:
        """For StreamSocket: the first frame, if it is whole. Scapy keeps the Padding for the next call."""
        pieces = StreamDecoder().feed(data[:MAXIMUM_FRAME])
        if not pieces:
            return None
        frame = cls(pieces[0])
        if rest := data[len(pieces[0]) :]:
            frame.add_payload(Padding(rest))
        return frame


class FlyologyProvision(_FixedLayer):
    name = "Provision"
    layout = PROVISION
    fields_desc = wire_fields(PROVISION)

    def describe(self) -> str:
        return f"Provision epoch={self.shown('topology_epoch')} role={self.shown('role')}"


class FlyologyProof(_FixedLayer):
    name = "Proof"
    layout = PROOF
    fields_desc = wire_fields(PROOF)

    def describe(self) -> str:
        return f"Proof epoch={self.shown('epoch')}"


class FlyologyCompensation(_FixedLayer):
    name = "Compensation"
    layout = COMPENSATION
    fields_desc = wire_fields(COMPENSATION)

    def describe(self) -> str:
        return self.shown("compensation")


class FlyologyFailure(_Layer):
    """The text is bytes, and Scapy shows bytes escaped, so it cannot drive a terminal."""

    name = "Failure"
    fields_desc: ClassVar[list[AnyField]] = [StrField("text", b"")]


class FlyologyMoreFrames(Raw):
    """Whole frames beyond MAXIMUM_STACKED_FRAMES. `frames_of` dissects them."""

    name = "More Flyology frames"


_LAYER_OF_LAYOUT = {layer.layout: layer for layer in (FlyologyProvision, FlyologyProof, FlyologyCompensation)}
_PAYLOAD_LAYERS = {kind: _LAYER_OF_LAYOUT[layout] for kind, layout in PAYLOADS.items()}

# The last binding wins, and a proof alone should mean the first kind that carries one.
for _kind, _layer in reversed(_PAYLOAD_LAYERS.items()):
    bind_top_down(Flyology, _layer, kind=int(_kind))
bind_top_down(Flyology, FlyologyFailure, kind=int(Kind.Failure_Message))


def _own_layers(frame: Packet) -> Iterator[Packet]:
    layer = frame.payload
    while layer and not isinstance(layer, Flyology | FlyologyMoreFrames | Padding):
        yield layer
        layer = layer.payload


def stacked(pieces: Sequence[bytes], limit: int = MAXIMUM_STACKED_FRAMES) -> Packet:
    """One packet, with a Flyology layer for each piece of a stream."""
    layers: list[Packet] = [Flyology(piece) for piece in pieces[:limit]]
    if pieces[limit:]:
        layers.append(FlyologyMoreFrames(b"".join(pieces[limit:])))
    for index in reversed(range(1, len(layers))):
        layers[index - 1].add_payload(layers[index])
    return layers[0]


def frames_of(packet: Packet) -> Iterator[Flyology]:
    """Each frame in a packet, as a packet of its own with the same time."""
    for layer in next(iter(packet)).iterpayloads():
        if isinstance(layer, Flyology):
            pieces = [layer.self_build() + layer.payload_bytes()]
        elif isinstance(layer, FlyologyMoreFrames):
            pieces = StreamDecoder().feed(layer.load)
        else:
            continue
        for piece in pieces:
            frame = Flyology(piece)
            frame.time = packet.time
            yield frame
