"""One coordinator, as far as the checker has followed it."""

from collections.abc import Iterable
from typing import NamedTuple

from flyology_scapy.analysis.check.episode import Episode, Outlook
from flyology_scapy.analysis.check.results import Place
from flyology_scapy.analysis.check.seen_image import CHANNEL_SIZE, SeenImage
from flyology_scapy.analysis.check.tracker import Belief
from flyology_scapy.capture.events import Event, Running, authority_of, decode_common_event
from flyology_scapy.capture.records import ORIGIN_SHIFT, Record, recorder_of
from flyology_scapy.protocol.frame import Authority, decode

Key = tuple[int, int]  # a coordinator: its process's origin, and its id

UNKNOWN = Outlook(Belief(frozenset()))  # it may be anywhere in a transaction


def key_for(record: Record, coordinator: int) -> Key:
    return record.channel >> ORIGIN_SHIFT, coordinator


class Sighting(NamedTuple):
    record: Record
    event: Event | None
    place: Place

    @property
    def authority(self) -> Authority | None:
        if self.record.is_event:
            return authority_of(self.event) if isinstance(self.event, Running) else None
        status, frame = decode(self.record.data)
        return None if status else frame.authority

    @property
    def claimed_key(self) -> Key | None:
        authority = self.authority
        return authority and key_for(self.record, authority.coordinator)


def sighting_of(record: Record, order: int) -> Sighting:
    time_ns, _, _, is_event, data, number, file = record
    place = tuple.__new__(Place, (order, time_ns, file, number))
    return tuple.__new__(Sighting, (record, decode_common_event(data) if is_event else None, place))


class Followed:
    """With no `episode` it is between two, and `is_opened` once the next transaction has its ids."""

    __slots__ = (
        "episode",
        "file",
        "identities",
        "is_opened",
        "key",
        "latest_upgrade",
        "outlook",
        "pending",
        "skipped",
    )

    def __init__(self, key: Key) -> None:
        self.key, self.outlook = key, UNKNOWN
        self.identities: tuple[bytes, ...] = ()
        self.episode: Episode | None = None
        self.pending: tuple[Episode, ...] = ()
        self.latest_upgrade = self.file = 0
        self.is_opened = False
        self.skipped = range(0)

    def current(self) -> Episode:
        """Its open episode, or a new one."""
        return self.episode or Episode(
            recorder_of(self.key[0] << ORIGIN_SHIFT), self.outlook, self.identities
        )

    def live_images(self) -> list[SeenImage]:
        return self.current().live_images() if self.episode or any(self.outlook.shapes) else []

    def channels(self) -> Iterable[int]:
        if self.episode:
            return self.episode.by_channel
        held = zip(self.identities, self.outlook.shapes, strict=True)
        return [int.from_bytes(identity[:CHANNEL_SIZE]) for identity, shape in held if shape]

    @property
    def began_late(self) -> bool:
        """Its open episode lacks its start."""
        return bool(self.episode and not self.outlook.belief.states)

    @property
    def is_only_announced(self) -> bool:
        """The recorder has attached, and nothing has happened yet."""
        return self.began_late and not self.current().observations
