"""The suite: each state of the agent against each class of stimulus. A case says nothing of what is right.

An id is `STATE/STIMULUS`, and does not change between releases.
"""

from collections.abc import Iterator
from typing import NamedTuple

from flyology_scapy.capture.events import Carried
from flyology_scapy.protocol.frame import Authority, Frame, encode
from flyology_scapy.protocol.payloads import Provision, encode_payload
from flyology_scapy.protocol.wire import (
    HEADER,
    HEADER_LENGTH,
    MAXIMUM_PAYLOAD,
    PROVISION,
    U64_MAX,
    Compensation,
    Kind,
    Layout,
    Role,
)
from flyology_sim.images import Await, Pause, ScriptStep, Send, SendDescriptors, Shut

AUTHORITY = Authority(17, 5, 9)
# Flyology's example application takes this one. Its fields differ, so a proof that is made up shows.
DEFAULT_PROVISION = Provision(0xF1, 1, 7, bytes(range(32)), Role.Canary_Safe)
PAUSE = Pause(0.05)

Script = tuple[ScriptStep, ...]
Stimuli = Iterator[tuple[str, list[ScriptStep]]]


class Case(NamedTuple):
    """The agent must get `reached_after` replies right for the case to begin. A `client` waits throughout."""

    id: str
    steps: Script
    reached_after: int = 0
    authority: Authority = AUTHORITY
    client: bool = False


class _State(NamedTuple):
    """`command` is what a coordinator sends next, and `replies` what it waits for to reach the next state."""

    name: str
    command: Kind | None
    replies: tuple[Kind, ...]


_K = Kind
_LIFE = (
    _State("await_Hello", _K.Hello, (_K.Acknowledgment,)),
    _State("await_Provision", _K.Provision, ()),
    _State("await_Expect_Capability", _K.Expect_Capability, (_K.Capability_Ready,)),
    _State("await_descriptor", None, (_K.Capability_Adopted, _K.Prepared_Message)),
    _State("Prepared", _K.Start_Canary_Message, (_K.Ready_Message,)),
    _State("Canary", _K.Promote_Message, (_K.Acknowledgment,)),
    _State("Active", _K.Drain_Message, (_K.Drained_Message,)),
)
_HELLO, _PROVISION, _EXPECT, _DESCRIPTOR, _PREPARED, _CANARY, _ACTIVE = range(len(_LIFE))
UPGRADE = "life/promote_and_drain"
IMPATIENT_PROMOTION = "life/promote_without_waiting"


def _with(layout: Layout, data: bytes, **values: int) -> bytes:
    for name, value in values.items():
        field = layout.by_name[name]
        data = data[: field.offset] + value.to_bytes(field.size) + data[field.offset + field.size :]
    return data


class _Writer:
    """Writes scripts for one authority and provision."""

    def __init__(self, provision: Provision, authority: Authority = AUTHORITY) -> None:
        self.provision, self._authority = encode_payload(provision), authority
        proof = encode_payload(provision.proof)
        self._payloads = {
            _K.Provision: self.provision,
            _K.Prepared_Message: proof,
            _K.Ready_Message: proof,
            _K.Compensation_Message: encode_payload(Compensation.Compensated),
            _K.Failure_Message: b"a failure",
        }

    def frame(self, state: int, kind: Kind, payload: bytes | None = None) -> bytes:
        """As the next frame in that state."""
        sequence = 1 + sum(earlier.command is not None for earlier in _LIFE[:state])
        payload = self._payloads.get(kind, b"") if payload is None else payload
        return encode(Frame(kind, self._authority, sequence, payload))

    def path(self, start: int, end: int) -> list[ScriptStep]:
        steps: list[ScriptStep] = []
        for state in range(start, end):
            _, command, replies = _LIFE[state]
            steps += [
                Send(self.frame(state, command)) if command else SendDescriptors(),
                *map(Await, replies),
            ]
        return steps


def _replies_before(state: int) -> int:
    return sum(len(earlier.replies) for earlier in _LIFE[:state])


def _frames(writer: _Writer, state: int, command: Kind) -> Iterator[tuple[str, bytes]]:
    """Every kind, and the command that is due with each thing wrong in turn."""
    for kind in Kind:
        yield f"kind:{kind.name}", writer.frame(state, kind)
    good = writer.frame(state, command)
    values = dict(zip(HEADER.by_name, HEADER.struct.unpack_from(good), strict=True))
    sequence = values["sequence"]
    for name in Authority._fields:
        yield f"wrong_authority:{name}", _with(HEADER, good, **{name: values[name] + 1})
    yield "wrong_authority:high_bits", _with(HEADER, good, upgrade=values["upgrade"] + (1 << 32))
    yield "sequence:skip", _with(HEADER, good, sequence=sequence + 1)
    yield "sequence:high_bits", _with(HEADER, good, sequence=sequence + (1 << 32))
    if sequence > 1:
        yield "sequence:repeat", _with(HEADER, good, sequence=sequence - 1)
    bad_headers = {
        "Bad_Magic": {"magic": values["magic"] ^ 1},
        "Unsupported_Version": {"version": 2},
        "Unknown_Message": {"kind": len(Kind) + 1},
        "Nonzero_Reserved": {"reserved": 1},
        "Nonzero_Reserved_Tail": {"reserved_tail": 1},
        "Invalid_Identity": {"coordinator": 0},
        "Invalid_Sequence": {"sequence": 0},
    }
    if state in (_HELLO, _PREPARED):  # one decoder serves every state
        bad_headers |= {
            "Bad_Magic_First_Byte": {"magic": values["magic"] ^ 1 << 24},
            "Unsupported_Version_Zero": {"version": 0},
            "Unsupported_Version_High_Byte": {"version": 0x0101},
            "Unknown_Message_Zero": {"kind": 0},
            "Unknown_Message_High_Bit": {"kind": command | 0x80},
            "Nonzero_Reserved_Tail_First_Byte": {"reserved_tail": 1 << 40},
            "Invalid_Identity_Upgrade": {"upgrade": 0},
            "Invalid_Identity_Candidate": {"candidate": 0},
        }
        oversized = _with(HEADER, good[:HEADER_LENGTH], length=0xFFFF)
        yield "bad_header:Oversized_Payload_Not_Sent", oversized
        yield "unexpected_payload:largest", writer.frame(state, command, bytes(MAXIMUM_PAYLOAD))
    for name, change in bad_headers.items():
        yield f"bad_header:{name}", _with(HEADER, good, **change)
    oversized = _with(HEADER, good[:HEADER_LENGTH], length=MAXIMUM_PAYLOAD + 1)
    yield "bad_header:Oversized_Payload", oversized + bytes(MAXIMUM_PAYLOAD + 1)
    if command is not _K.Provision:
        yield f"unexpected_payload:{command.name}", writer.frame(state, command, b"stray")
        return
    provision = writer.provision
    for name, payload in {
        "empty": b"",
        "short": provision[:-1],
        "long": provision + b"\0",
        "reserved": _with(PROVISION, provision, padding=1),
        "reserved_first_byte": _with(PROVISION, provision, padding=1 << 48),
        "role_0": _with(PROVISION, provision, role=0),
        "role_5": _with(PROVISION, provision, role=len(Role) + 1),
        "zero_signature": _with(PROVISION, provision, application_signature=0),
        "zero_schema": _with(PROVISION, provision, topology_schema=0),
        "zero_epoch": _with(PROVISION, provision, topology_epoch=0),
    }.items():
        yield f"bad_payload:{name}", writer.frame(state, command, payload)


def _stimuli(writer: _Writer, state: int, command: Kind, onward: list[ScriptStep]) -> Stimuli:
    """`onward` follows a stimulus that gets no reply, to show what the agent made of it."""
    for name, data in _frames(writer, state, command):
        yield name, [Send(data), *onward]
    good = writer.frame(state, command)
    pieces = good[:5], good[5:-1], good[-1:]
    yield "split_delivery", [Send(pieces[0]), PAUSE, Send(pieces[1]), PAUSE, Send(pieces[2]), *onward]
    yield "eof", [Shut("control")]
    yield "eof_mid_header", [Send(good[:20]), Shut("control")]
    yield "eof_mid_payload", [Send(writer.frame(state, command, writer.provision)[:-10]), Shut("control")]
    yield "close_both_lanes", [Shut("both")]
    yield "partial_frame_then_silence", [Send(good[:20]), PAUSE]
    yield "silence", [PAUSE, PAUSE, Send(good), *onward]
    yield "descriptor:listener", [SendDescriptors(), PAUSE, Send(good), *onward]
    yield "descriptor:eof", [Shut("capability"), PAUSE, Send(good), *onward]


def _handoffs(writer: _Writer) -> Stimuli:
    """Here the agent ignores the control lane, and reads it once it has the listener."""
    listener = (Carried.Listener,)
    for name, handoff in {
        "listener": SendDescriptors(),
        "non_listening_socket": SendDescriptors((Carried.Not_Listening,)),
        "datagram_socket": SendDescriptors((Carried.Not_A_Stream,)),
        "not_a_socket": SendDescriptors((Carried.Not_A_Socket,)),
        "no_fd": SendDescriptors(()),
        "two_fds": SendDescriptors(listener * 2),
        "zero_byte": SendDescriptors(listener, b"\0"),
        "other_byte": SendDescriptors(listener, b"x"),
        "two_bytes": SendDescriptors(listener, b"FF"),
    }.items():
        yield f"descriptor:{name}", [handoff]
    yield "descriptor:eof", [Shut("capability")]
    yield "close_both_lanes", [Shut("both")]
    onward: list[ScriptStep] = [PAUSE, SendDescriptors()]
    yield "silence", [PAUSE, *onward]
    yield "eof", [Shut("control"), *onward]
    frames = dict(_frames(writer, _DESCRIPTOR, _K.Cancel_Message))
    for name in (
        "kind:Hello", "kind:Cancel_Message", "kind:Drain_Message", "kind:Start_Canary_Message",
        "wrong_authority:upgrade", "sequence:skip", "bad_header:Bad_Magic",
        "unexpected_payload:Cancel_Message",
    ):  # fmt: skip
        yield name, [Send(frames[name]), *onward]


def _lives(provision: Provision) -> Iterator[Case]:
    writer, whole = _Writer(provision), len(_LIFE)
    prepared, canary = _replies_before(_PREPARED), _replies_before(_CANARY)
    yield Case(UPGRADE, tuple(writer.path(0, whole)))
    cancel = Send(writer.frame(_CANARY, _K.Cancel_Message))
    yield Case("life/cancel_canary", (*writer.path(0, _CANARY), cancel), canary)
    start = Send(writer.frame(_PREPARED, _K.Start_Canary_Message))
    yield Case(
        "life/cancel_crosses_ready", (*writer.path(0, _PREPARED), start, Pause(0.002), cancel), prepared
    )
    promote = Send(writer.frame(_CANARY, _K.Promote_Message))
    yield Case(IMPATIENT_PROMOTION, (*writer.path(0, _PREPARED), start, Pause(0.2), promote), prepared)
    cancel = Send(writer.frame(_PREPARED, _K.Cancel_Message))
    steps = (*writer.path(0, _PREPARED), PAUSE, PAUSE, cancel)
    yield Case("life/client_before_canary", steps, prepared, client=True)
    greeting = b"".join(step.data for step in writer.path(0, _DESCRIPTOR) if isinstance(step, Send))
    yield Case("life/frames_in_one_write", (Send(greeting), Await(_K.Capability_Ready)), prepared)
    largest = Authority(U64_MAX, U64_MAX - 1, (1 << 63) + 1)
    steps = tuple(_Writer(provision, largest).path(0, _PREPARED))
    yield Case("life/largest_authority", steps, prepared, largest)
    others = {f"role_{role.name}": provision._replace(role=role) for role in Role}
    others["largest_epoch"] = provision._replace(topology_epoch=U64_MAX)
    others["other_digest"] = provision._replace(digest=provision.digest[:1] + b"\xa5" * 31)
    for name, other in others.items():
        yield Case(f"life/{name}", tuple(_Writer(other).path(0, _CANARY)), canary)


def all_cases(provision: Provision = DEFAULT_PROVISION) -> list[Case]:
    writer = _Writer(provision)
    cases = list(_lives(provision))
    for state, (name, command, _) in enumerate(_LIFE):
        onward = writer.path(_EXPECT, _DESCRIPTOR)[:1] if state == _PROVISION else []
        path, reached_after = writer.path(0, state), _replies_before(state)
        for stimulus, steps in _stimuli(writer, state, command, onward) if command else _handoffs(writer):
            cases.append(Case(f"{name}/{stimulus}", (*path, *steps), reached_after))
        if state != _PREPARED:
            continue
        # The agent looks for a command before it asks whether it is ready, so one write reaches this state.
        start = writer.frame(state, _K.Start_Canary_Message)
        for stimulus, (first, *rest) in _stimuli(writer, _CANARY, _K.Cancel_Message, []):
            steps = [Send(start + first.data)] if isinstance(first, Send) else [Send(start), first]
            cases.append(Case(f"awaiting_readiness/{stimulus}", (*path, *steps, *rest), reached_after))
    return cases
