"""A case as moves. Frames get their sequence and authority last, so a case stays sound as it is cut down."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from flyology_scapy.capture.events import Carried
from flyology_scapy.protocol.frame import Authority, Frame, encode
from flyology_scapy.protocol.payloads import Provision
from flyology_scapy.protocol.wire import CAPABILITY_MARKER, HEADER, HEADER_LENGTH, PAYLOADS, Kind
from flyology_scapy.text import counted


class Value(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag=True):
    """What a campaign's folder can store."""


class Flaw(Value, frozen=True):
    """A change to a field of the header, or of the frame's own payload."""

    field: str
    value: int
    how: Literal["set", "add", "xor"] = "set"

    def apply(self, data: bytes, kind: Kind) -> bytes:
        in_header = self.field in HEADER.by_name
        field = (HEADER if in_header else PAYLOADS[kind]).by_name[self.field]
        start = field.offset + (0 if in_header else HEADER_LENGTH)
        old = int.from_bytes(data[start : start + field.size])
        new = {"set": self.value, "add": old + self.value, "xor": old ^ self.value}[self.how]
        return data[:start] + (new % (1 << 8 * field.size)).to_bytes(field.size) + data[start + field.size :]

    def __str__(self) -> str:
        forms = {"set": f"= {self.value}", "add": f"{self.value:+}", "xor": f"xor {self.value:#x}"}
        return f"{self.field} {forms[self.how]}"


class Say(Value, frozen=True):
    """A frame, sent `times` over. `size` cuts its payload, or pads it with `fill`.

    The peer reads up to each of `cuts` and the rest comes `gap_s` later. Only the first `keep` bytes are
    ever sent. A `joined` frame shares its write with the next.
    """

    kind: Kind
    flaw: Flaw | None = None
    size: Annotated[int, Meta(ge=0, le=0xFFFF)] | None = None
    fill: Annotated[bytes, Meta(min_length=1)] = b"stray"
    cuts: tuple[int, ...] = ()
    gap_s: Annotated[float, Meta(ge=0, le=60)] = 0.0
    keep: int | None = None
    joined: bool = False
    times: Annotated[int, Meta(ge=1, le=100_000)] = 1

    def __post_init__(self) -> None:
        layouts = HEADER, PAYLOADS.get(self.kind, HEADER)
        if self.flaw and not any(self.flaw.field in layout.by_name for layout in layouts):
            raise ValueError(f"{self.kind.name} has no field {self.flaw.field!r}")

    def pieces(self, authority: Authority, sequence: int, payload: bytes) -> list[bytes]:
        if self.size is not None:
            payload = (payload + self.fill * (self.size // len(self.fill) + 1))[: self.size]
        header = encode(Frame(self.kind, authority, sequence))
        data = Flaw("length", len(payload)).apply(header, self.kind) + payload if payload else header
        data = (self.flaw.apply(data, self.kind) if self.flaw else data)[: self.keep]
        edges = [0, *(cut for cut in self.cuts if cut < len(data)), len(data)]
        return [data[start:end] for start, end in pairwise(edges)]

    @property
    def is_stray(self) -> bool:
        """It has a payload that the real peers ignore."""
        ignored = self.kind not in PAYLOADS and self.kind is not Kind.Expect_Capability
        return ignored and 0 < (self.size or 0) <= HEADER.by_name["length"].high

    @property
    def defect(self) -> str | None:
        """What is wrong with it wherever it is sent."""
        if self.keep is not None and not self.flaw:
            return "unfinished frame"
        if self.flaw:
            return f"bad {self.flaw.field}"
        natural = PAYLOADS[self.kind].size if self.kind in PAYLOADS else 0
        if self.size in (None, natural) or self.is_stray:
            return None
        return "bad length" if (self.size or 0) > HEADER.by_name["length"].high else "bad payload size"

    def manners(self) -> Iterator[str]:
        """What is odd about it, and legal."""
        odd = {"stray payload": self.is_stray, "split": self.cuts, "joined": self.joined}
        yield from (name for name, holds in odd.items() if holds)
        yield from ["many times"] * (self.times > 1)

    def __str__(self) -> str:
        cuts = ", ".join(map(str, self.cuts[:4])) + ", ..." * (len(self.cuts) > 4)
        details = {
            f"{self.flaw}": self.flaw,
            f"payload of {counted(self.size or 0, 'byte')}": self.size is not None,
            f"split at {cuts}": self.cuts,
            f"the rest {self.gap_s:g} s later": self.gap_s,
            f"only {counted(self.keep or 0, 'byte')} sent": self.keep is not None,
            f"{self.times:,} times": self.times > 1,
            "in one write with the next": self.joined,
        }
        said = "; ".join(text for text, holds in details.items() if holds)
        return self.kind.name + (f" ({said})" if said else "")


class Hand(Value, frozen=True):
    """A message on the capability lane."""

    carried: tuple[Carried, ...] = (Carried.Listener,)
    marker: Annotated[bytes, Meta(min_length=1)] = CAPABILITY_MARKER

    @property
    def defect(self) -> str | None:
        if len(self.carried) != 1:
            return "many descriptors" if self.carried else "no descriptor"
        if self.carried[0] is not Carried.Listener:
            return f"descriptor {self.carried[0].name}"
        return None if self.marker[0] else "zero marker"

    def __str__(self) -> str:
        what = counted(len(self.carried), "descriptor") if len(self.carried) > 1 else self.defect
        marker = "" if self.marker == CAPABILITY_MARKER else f" (marker {self.marker.hex()})"
        return (what if self.carried != (Carried.Listener,) and what else "the listener") + marker


class Rest(Value, frozen=True):
    seconds: Annotated[float, Meta(ge=0, le=60)]

    def __str__(self) -> str:
        return f"a pause of {self.seconds:g} s"


class End(Value, frozen=True):
    lane: Literal["control", "capability", "both"]

    def __str__(self) -> str:
        return "end of both lanes" if self.lane == "both" else f"end of the {self.lane} lane"


Move = Say | Hand | Rest | End


class Case(Value, frozen=True):
    """One life of an agent."""

    authority: Authority
    provision: Provision
    moves: tuple[Move, ...]


class Exact(Value, frozen=True):
    """A case as the very bytes that were sent, in the steps of a scenario's script."""

    authority: Authority
    accepted: Provision
    script: list[dict[str, Any]]


class Misreply(Value, frozen=True):
    """One run of a coordinator. Its stand-in number `image` is faithful, except for reply number `at`.

    `moves` go in that reply's place, and a `situation` makes the application fail in a legal way.
    """

    image: int = 0
    at: int = 0
    moves: tuple[Move, ...] = ()
    situation: str | None = None
