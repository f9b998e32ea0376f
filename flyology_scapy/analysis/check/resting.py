"""A coordinator between transactions, as a small value.

Its `shape` is all that the checker's next answers depend on, apart from who the active image is. That is what
lets the bulk path judge each shape of conversation once, and lets many idle coordinators cost little memory.
"""

from struct import Struct
from typing import NamedTuple

from flyology_scapy.analysis.check.image import Image
from flyology_scapy.analysis.check.lineage import Lineage, Results
from flyology_scapy.analysis.check.results import Place
from flyology_scapy.capture.events import Exit, Task
from flyology_scapy.protocol.conversation import Position, State
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.payloads import Provision, decode_payload, encode_payload
from flyology_scapy.protocol.wire import Kind

# An identity is an image's channel, its authority, then its provision.
NAME = Struct(">QQQQ")
CHANNEL_SIZE = 8

_EARLIER = Place(-1, 0, 0, 0)


class ActiveShape(NamedTuple):
    position: Position
    expected: tuple[int | None, ...]
    spawned: bool
    closed: bool
    exited: bool
    tasks: tuple[Task, ...]


class Shape(NamedTuple):
    """After `active`, here and in Rest, each field is the Lineage attribute of the same name."""

    active: ActiveShape | None = None
    retained: bool | None = False
    has_retired: bool = False
    can_roll_back: bool = False
    slot_poisoned: bool = False
    saw_handoffs: bool = False

    @property
    def is_ready(self) -> bool:
        """Nothing is left to settle before an upgrade begins."""
        return self.active is None or self.active.position.state is State.Active


class Rest(NamedTuple):
    shape: Shape = Shape()
    active: bytes = b""  # the active image's identity
    retained_provision: bytes | None = None
    retired_provision: bytes | None = None
    latest_upgrade: int = 0

    @property
    def channel(self) -> int | None:
        return int.from_bytes(self.active[:CHANNEL_SIZE]) if self.active else None


def freeze(lineage: Lineage) -> Rest | None:
    """None while anything is under way, or anything unusual is still to be reported."""
    if (
        lineage.attempt
        or lineage.bystanders
        or lineage.lingering
        or lineage.starved_by
        or lineage.phantom_active
    ):
        return None
    active, identity = None, b""
    if image := lineage.active:
        channel = image.channel
        is_serving = image.state is State.Active and not (image.gone or image.drains)
        has_left = image.state is State.Drained and image.exit in (None, Exit()) and not image.was_killed
        is_unusual = channel.reported or image.died or image.orphaned or image.has_unread or image.refusal
        if is_unusual or not (is_serving or has_left) or not (image.provision and channel.authority):
            return None
        flags = (image.spawned is not None, image.closed is not None, image.exited is not None)
        active = ActiveShape(
            channel.positions[0], tuple(channel.expected), *flags, tuple(image.tasks.values())
        )
        identity = NAME.pack(image.id, *channel.authority) + image.provision
    shape = Shape(active, *(getattr(lineage, name) for name in Shape._fields[1:]))
    return Rest(shape, identity, *(getattr(lineage, name) for name in Rest._fields[2:]))


def thaw(rest: Rest, results: Results) -> Lineage:
    lineage = Lineage(results)
    vars(lineage).update(zip(Shape._fields[1:] + Rest._fields[2:], rest.shape[1:] + rest[2:], strict=True))
    if rest.shape.active:
        lineage.active = _image_of(rest.active, rest.shape.active)
    return lineage


def _image_of(identity: bytes, shape: ActiveShape) -> Image:
    channel_id, *authority = NAME.unpack_from(identity)
    image = Image(channel_id, _EARLIER)
    image.provision = identity[NAME.size :]
    image.state, image.phase = shape.position
    image.sent = {Kind.Hello: _EARLIER}
    image.tasks = {task.name: task for task in shape.tasks}
    image.spawned = _EARLIER if shape.spawned else None
    image.closed = _EARLIER if shape.closed else None
    if shape.exited:
        image.exited, image.exit = _EARLIER, Exit()
    if image.state is State.Drained:
        image.drains = (_EARLIER,)
    channel = image.channel
    channel.authority = Authority(*authority)
    channel.positions, channel.expected = (shape.position,), list(shape.expected)
    provision = decode_payload(Kind.Provision, image.provision)[1]
    if isinstance(provision, Provision):
        channel.proof = encode_payload(provision.proof)
    return image
