"""What a log tells of processes, sockets and images. A filtered log leaves any of it unknown."""

from dataclasses import dataclass, field
from typing import TypeVar

from flyology_scapy.capture.events import Carried, Exit, Killer, SpawnFailed
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.stream import StreamDecoder
from flyology_scapy.protocol.wire import Sender

MAXIMUM_REMEMBERED = 32_768  # threads, sockets or images whose end the log never shows

K = TypeVar("K")
V = TypeVar("V")


def remember(table: dict[K, V], key: K, value: V) -> None:
    table[key] = value
    if len(table) > MAXIMUM_REMEMBERED:
        for oldest in list(table)[: MAXIMUM_REMEMBERED // 4]:
            del table[oldest]


@dataclass(slots=True, eq=False)
class Flow:
    """One direction of one lane."""

    decoder: StreamDecoder = field(default_factory=StreamDecoder)
    sends_shown: bool = False  # if not, the bytes come from the other side's reads
    cut_off: bool = False  # its sender died in a send, so only a read can tell what went
    unread: int = 0
    emptied: bool = False  # the log shows the read that took the last byte sent
    after_hole: bool = False
    closed: bool = False
    maybe_closed: bool = False  # unless a copy of the descriptor was made unseen


@dataclass(slots=True, eq=False)
class Coordinator:
    origin: int
    process: "Process | None"
    images: "dict[Image, None]" = field(default_factory=dict)  # the live ones, oldest first
    started: int = 0
    reads_shown: bool = False
    awaiting_listener: "Image | None" = None
    ended: bool = False


@dataclass(slots=True, eq=False)
class Image:
    """`control` and `capability` are indexed by sender."""

    coordinator: Coordinator
    channel: int
    authority: Authority
    control: tuple[Flow, Flow] = field(default_factory=lambda: (Flow(), Flow()))
    capability: tuple[Flow, Flow] = field(default_factory=lambda: (Flow(), Flow()))
    processes: "list[Process]" = field(default_factory=list)  # the traced ones, its own first
    greeted: bool = False  # the coordinator was seen to use the control lane
    joined_late: bool = False  # its lanes may hold bytes from before the log
    commanded_ns: int = 0  # the time of the coordinator's last frame
    has_replied: bool = False  # since the coordinator's last frame or handoff
    unconfirmed_reply: bytes = b""  # the agent's last frame, until a Read covers it
    read_to_the_end: bool = False
    relayed: bool = False  # it is a tap, which repeats the frames on lanes of its own
    killer: Killer | None = None  # set by the first sign that it is dying
    ended: bool = False
    exited_with_zero: bool = False


@dataclass(slots=True, eq=False)
class Socket:
    """One socket, under however many descriptors. With an `image`, it is `side`'s end of a lane."""

    foreign: bool = False  # known to be no lane
    carried: Carried = Carried.Unknown
    inode: int = 0
    peer: "Socket | None" = None
    image: Image | None = None
    side: Sender = Sender.Coordinator
    is_control: bool = True
    user: "Process | None" = None  # the last process to send or receive on it

    def bind(self, image: Image, side: Sender, is_control: bool = True) -> None:
        self.image, self.side, self.is_control = image, side, is_control
        if self.peer:
            self.peer.image, self.peer.side, self.peer.is_control = image, Sender(1 - side), is_control

    @property
    def flows(self) -> tuple[Flow, Flow]:
        assert self.image
        return self.image.control if self.is_control else self.image.capability


@dataclass(slots=True, eq=False)
class Process:
    """Where no fork or exec was seen, `certain` is false: this may be just one thread of a process."""

    pid: int
    first_time_ns: int
    certain: bool = False
    traced: bool = False
    parent: "Process | None" = None
    sockets: dict[int, Socket] = field(default_factory=dict)
    threads: set[int] = field(default_factory=set)
    image: Image | None = None  # the image that it is, or is a descendant of
    coordinator: Coordinator | None = None
    last_child: "Process | None" = None
    failed_spawn: SpawnFailed | None = None
    exiting: Exit | None = None

    @property
    def is_image(self) -> bool:
        return bool(self.image and not (self.parent and self.parent.image is self.image))

    def holds(self, socket: Socket) -> bool:
        return socket in self.sockets.values()
