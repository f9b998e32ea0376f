"""A capture, sorted by coordinator and by image."""

from collections.abc import Iterable

from flyology_scapy.analysis.check.channel import FROM_STRACE, SEES_EVERY_SEND
from flyology_scapy.capture.events import (
    Call,
    Close,
    Closing,
    Descriptor,
    Event,
    Exit,
    Hole,
    Killer,
    Return,
    Running,
    Spawn,
    SpawnFailed,
    Task,
    authority_of,
    decode_common_event,
)
from flyology_scapy.capture.records import IMAGE_MASK, Record, Recorder, recorder_of
from flyology_scapy.protocol.frame import Authority, Frame, decode
from flyology_scapy.protocol.payloads import Provision, decode_payload
from flyology_scapy.protocol.wire import HEADER_LENGTH, KIND_OFFSET, Kind, Sender

_ACTIONS = {bytes, Spawn, SpawnFailed, Descriptor, Close, Call, Return}
_KINDS = {bytes([kind]): kind for kind in Kind}


def kind_of(data: bytes) -> Kind | None:
    """What the bytes claim to be, valid or not."""
    return _KINDS.get(data[KIND_OFFSET : KIND_OFFSET + 1])


def frame_of(item: object) -> Frame | None:
    if type(item) is not bytes:
        return None
    status, frame = decode(item)
    return None if status else frame


class Packet:
    """A record. `order` counts within the capture, and `at` within its coordinator's packets.

    An assumed packet stands for one that the recorder missed. It has `number` 0.
    """

    __slots__ = ("at", "file", "item", "number", "order", "sender", "time_ns", "track")

    def __init__(
        self, order: int, time_ns: int, file: int, number: int, sender: Sender, item: bytes | Event,
        track: "Track",
    ) -> None:  # fmt: skip
        self.order, self.time_ns, self.file, self.number = order, time_ns, file, number
        self.sender, self.item, self.track = sender, item, track
        self.at = 0

    @property
    def frame(self) -> Frame | None:
        return frame_of(self.item)

    @property
    def is_action(self) -> bool:
        """Did the coordinator do this?"""
        item = self.item
        if type(item) is Exit:
            return item.killer is Killer.Coordinator and not self.track.died_in_use
        if type(item) is Close and (item.how is Closing.Process_Ended or not self.track.has_frames):
            return False  # a lane that was never adopted may be closed at any time
        return self.sender is Sender.Coordinator and type(item) in _ACTIONS

    def assume(self, sender: Sender, item: bytes | Event) -> "Packet":
        """An assumed packet of the same image, at this one's place."""
        return Packet(self.order, self.time_ns, self.file, 0, sender, item, self.track)


class Track:
    """One image's packets. `number` counts images from 1, and is 0 for a coordinator's own events."""

    __slots__ = (
        "authority",
        "channel",
        "died_in_use",
        "has_frames",
        "has_holes",
        "has_tasks",
        "is_over",
        "number",
        "packets",
        "recorded",
    )

    def __init__(self, channel: int) -> None:
        self.channel = channel
        self.number = 0
        self.authority: Authority | None = None
        self.recorded: list[Packet] = []
        self.packets = self.recorded  # with the assumed ones, once it is completed
        self.has_frames = self.has_holes = self.has_tasks = self.is_over = self.died_in_use = False

    @property
    def recorder(self) -> Recorder:
        return recorder_of(self.channel)

    @property
    def may_end_unseen(self) -> bool:
        """An strace that attaches to a coordinator does not follow the images that it has already."""
        return self.recorder not in SEES_EVERY_SEND or not isinstance(self.recorded[0].item, Spawn | Running)

    @property
    def executable(self) -> bytes:
        first = self.packets[0].item
        return first.executable if isinstance(first, Spawn | SpawnFailed) else b""

    @property
    def provision(self) -> Provision | None:
        for packet in self.packets:
            item = packet.item
            if (
                type(item) is bytes
                and packet.sender is Sender.Coordinator
                and kind_of(item) is Kind.Provision
            ):
                provision = decode_payload(Kind.Provision, item[HEADER_LENGTH:])[1]
                return provision if isinstance(provision, Provision) else None
        return None

    def is_reused_by(self, item: bytes | Event) -> bool:
        """Does another image begin here, as when a pid or a port comes round again?"""
        if type(item) is bytes:
            if not self.is_over or kind_of(item) is not Kind.Hello:
                return False
            return (hello := frame_of(item)) is not None and hello.sequence == 1 and self.has_frames
        return isinstance(item, Spawn | SpawnFailed)

    def add(self, packet: Packet) -> None:
        item = packet.item
        self.packets.append(packet)
        if type(item) is bytes:
            self.has_frames = True
            if self.authority is None and (frame := frame_of(item)):
                self.authority = frame.authority
        elif isinstance(item, Close | Exit):
            # The library closes a lane before it kills, so this kill would be the main program's own.
            self.died_in_use |= type(item) is Exit and not self.is_over and self.has_frames
            self.is_over = True
        elif isinstance(item, Spawn | SpawnFailed | Running):
            self.authority = self.authority or authority_of(item)
            self.has_frames |= type(item) is Running  # before the capture
        else:
            self.has_holes |= type(item) is Hole
            self.has_frames |= self.has_holes
            self.has_tasks |= type(item) is Task


class Life:
    """All that one coordinator id did in one process. It may have been shut down and initialized again."""

    __slots__ = ("began_earlier", "is_fully_seen", "opens_with_rollback", "own", "packets", "tracks")

    def __init__(self, origin: int) -> None:
        self.own = Track(origin)
        self.tracks: list[Track] = []
        self.packets: list[Packet] = []
        self.began_earlier = self.opens_with_rollback = False
        self.is_fully_seen = False  # its recorder saw every spawn, close and exit


def _is_fully_seen(life: Life) -> bool:
    """An strace log may have been filtered, or not have followed the images."""
    if life.own.recorder not in FROM_STRACE:
        return life.own.recorder in SEES_EVERY_SEND
    shown = {type(packet.item) for track in life.tracks for packet in track.recorded}
    has_let_go = any(track.has_frames and track.is_over for track in life.tracks[:-1])
    return not shown.isdisjoint((Spawn, SpawnFailed, Running)) and (Close in shown or not has_let_go)


def lives_in(records: Iterable[Record]) -> tuple[list[Life], list[Track]]:
    """The coordinators, and the channels that never show an authority. `Life.packets` is left empty."""
    tracks: list[Track] = []
    current: dict[int, Track] = {}
    lives: dict[tuple[int, int], Life] = {}

    def life_of(channel: int, coordinator: int) -> Life:
        key = channel & ~IMAGE_MASK, coordinator
        return lives.get(key) or lives.setdefault(key, Life(key[0]))

    for order, (time_ns, channel, sender, is_event, data, number, file) in enumerate(records):
        item = decode_common_event(data) if is_event else data
        if item is None:
            continue
        track = current.get(channel)
        if isinstance(item, Call | Return):
            track = life_of(channel, item.coordinator).own
        elif track is None or track.is_reused_by(item):
            tracks.append(track := Track(channel))
            track.number, current[channel] = len(tracks), track
        track.add(Packet(order, time_ns, file, number or order + 1, sender, item, track))
    for track in tracks:
        if track.authority:
            life_of(track.channel, track.authority.coordinator).tracks.append(track)
    for life in lives.values():
        life.is_fully_seen = _is_fully_seen(life)
    return list(lives.values()), [track for track in tracks if not track.authority]
