"""The four payloads: provision, proof, compensation and failure text."""

from typing import Any, NamedTuple

from flyology_scapy.protocol.wire import (
    COMPENSATION,
    DIGEST_LENGTH,
    PAYLOADS,
    PROOF,
    PROVISION,
    Compensation,
    Kind,
    Layout,
    Role,
    Status,
)

EMPTY_FAILURE = b"image agent reported failure"
AGENT_FAILURE_LIMIT = 200  # GNAT cuts an exception's message here, even inside a character
COORDINATOR_FAILURE_LIMIT = 256


class Proof(NamedTuple):
    epoch: int
    digest: bytes


class Provision(NamedTuple):
    application_signature: int = 1
    topology_schema: int = 1
    topology_epoch: int = 1
    digest: bytes = bytes(DIGEST_LENGTH)
    role: Role = Role.Canary_Safe

    @property
    def proof(self) -> Proof:
        """What an agent that took this provision must answer."""
        return Proof(self.topology_epoch, self.digest)


Payload = Provision | Proof | Compensation


def _pack(layout: Layout, *values: Any) -> bytes:
    if (status := layout.status_of(values)) is not Status.Decoded:
        raise ValueError(f"cannot encode this {layout.name}: {status.name}")
    return layout.struct.pack(*values)


def encode_payload(payload: Payload) -> bytes:
    if isinstance(payload, Compensation):
        return _pack(COMPENSATION, payload)
    if len(payload.digest) != DIGEST_LENGTH:
        raise ValueError(f"a digest has {DIGEST_LENGTH} bytes, not {len(payload.digest)}")
    if isinstance(payload, Proof):
        return _pack(PROOF, *payload)
    return _pack(PROVISION, *payload, PROVISION.by_name["padding"].low)


def decode_payload(kind: Kind, data: bytes) -> tuple[Status, Payload | None]:
    """The typed payload of a frame of this kind. It is None on failure, and for text and empty kinds."""
    layout = PAYLOADS.get(kind)
    if layout is None:
        return Status.Decoded, None
    if len(data) != layout.size:
        return Status.Wrong_Length, None
    values = layout.struct.unpack(data)
    if (status := layout.status_of(values)) is not Status.Decoded:
        return status, None
    if layout is PROOF:
        return status, Proof(*values)
    if layout is PROVISION:
        signature, schema, epoch, digest, role, _ = values
        return status, Provision(signature, schema, epoch, digest, Role(role))
    return status, Compensation(values[0])


def failure_text(data: bytes) -> bytes:
    """What a Failure_Message with this payload says."""
    return data or EMPTY_FAILURE
