"""Hypothesis strategies for your own tests. They need the `testing` extra."""

from hypothesis import strategies as st

from flyology_scapy.protocol.conversation import TABLE, State
from flyology_scapy.protocol.frame import Authority, Frame, encode
from flyology_scapy.protocol.payloads import AGENT_FAILURE_LIMIT, Provision, encode_payload
from flyology_scapy.protocol.wire import (
    DIGEST_LENGTH,
    HEADER,
    MAXIMUM_PAYLOAD,
    PAYLOADS,
    PROOF,
    U64_MAX,
    Compensation,
    Field,
    Kind,
    Role,
    Sender,
    Status,
)
from flyology_sim.explore.deployments import IMAGE_FAULTS, MISSING, deployment, random_fault
from flyology_sim.images import Fault
from flyology_sim.scenarios.model import Scenario

FRAME_STATUSES = tuple(status for status in Status if status not in (Status.Decoded, Status.Invalid_Value))

# Where an id breaks a narrower integer, or a double.
_BOUNDARIES = [2**bits + step for bits in (8, 16, 32, 53, 63) for step in (-1, 0, 1)] + [U64_MAX]


def ids() -> st.SearchStrategy[int]:
    """Nonzero 64-bit values."""
    return st.integers(1, U64_MAX) | st.sampled_from(_BOUNDARIES)


def authorities() -> st.SearchStrategy[Authority]:
    return st.builds(Authority, ids(), ids(), ids())


def provisions() -> st.SearchStrategy[Provision]:
    digests = st.binary(min_size=DIGEST_LENGTH, max_size=DIGEST_LENGTH)
    return st.builds(Provision, ids(), ids(), ids(), digests, st.sampled_from(Role))


def _payloads(kind: Kind, provision: Provision, text_limit: int) -> st.SearchStrategy[bytes]:
    if kind is Kind.Failure_Message:
        return st.binary(max_size=text_limit) | st.binary(min_size=1, max_size=1).map(
            lambda b: b * text_limit
        )
    if kind is Kind.Compensation_Message:
        return st.sampled_from(Compensation).map(encode_payload)
    if kind in PAYLOADS:
        return st.just(encode_payload(provision.proof if PAYLOADS[kind] is PROOF else provision))
    return st.just(b"")


@st.composite
def frames(draw: st.DrawFn, kind: Kind | None = None) -> Frame:
    """Frames that decode, each with a valid payload for its kind. `frames().map(encode)` gives bytes."""
    kind = kind or draw(st.sampled_from(Kind))
    provision = draw(provisions()) if kind in PAYLOADS else Provision()
    return Frame(kind, draw(authorities()), draw(ids()), draw(_payloads(kind, provision, MAXIMUM_PAYLOAD)))


def _bad_values(field: Field) -> st.SearchStrategy[bytes]:
    low, high = (field.low, field.high) if field.is_integer else (0, 0)
    ranges = [(0, low - 1), (high + 1, 256**field.size - 1)]
    values = st.one_of([st.integers(first, last) for first, last in ranges if first <= last])
    return values.map(lambda value: value.to_bytes(field.size))


@st.composite
def invalid_frames(draw: st.DrawFn, status: Status | None = None) -> bytes:
    """Bytes that `decode` refuses with this status, or with any of FRAME_STATUSES."""
    status = draw(st.sampled_from(FRAME_STATUSES)) if status is None else status
    if status not in FRAME_STATUSES:
        raise ValueError(f"no invalid frame decodes as {status.name}")
    data = encode(draw(frames()))
    if status is Status.Need_More_Data:
        return data[: draw(st.integers(0, len(data) - 1))]
    if status is Status.Wrong_Length:
        return data + draw(st.binary(min_size=1, max_size=8))
    field = draw(st.sampled_from([field for field in HEADER.tests if field.status is status]))
    return data[: field.offset] + draw(_bad_values(field)) + data[field.offset + field.size :]


@st.composite
def conversations(draw: st.DrawFn) -> list[Frame]:
    """Both peers' frames on one channel, from Hello to its end, as real peers could send them.

    `sender_of(frame.kind)` says whose each is. Every prefix is a conversation too.
    """
    authority, provision = draw(authorities()), draw(provisions())
    state, sent = State.Spawned, dict.fromkeys(Sender, 0)
    conversation: list[Frame] = []
    while rows := [row for row in TABLE.values() if row.state is state]:
        # An agent may give up almost anywhere, which would leave few conversations long.
        healthy = [row for row in rows if row.kind is not Kind.Failure_Message]
        row = draw(st.sampled_from(healthy * 8 + rows if conversation else healthy))
        sent[row.sender] += 1
        payload = draw(_payloads(row.kind, provision, AGENT_FAILURE_LIMIT))
        conversation.append(Frame(row.kind, authority, sent[row.sender], payload))
        state = row.next_state
    return conversation


def faults() -> st.SearchStrategy[Fault]:
    """Anything that can be wrong with an image that has the default workers."""
    names = st.sampled_from([name for name in IMAGE_FAULTS if name != MISSING])
    return st.builds(random_fault, st.randoms(use_true_random=False), names)


def scenarios() -> st.SearchStrategy[Scenario]:
    """The deployments that `explore` tries."""
    return st.randoms(use_true_random=False).map(deployment)
