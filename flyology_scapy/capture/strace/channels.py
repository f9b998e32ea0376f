"""What happens on the lanes, as records."""

from flyology_scapy.capture.events import (
    Close,
    Closing,
    Descriptor,
    Event,
    Exit,
    Hole,
    Running,
    Unread,
    event_record,
)
from flyology_scapy.capture.records import Record, Recorder, origin_id
from flyology_scapy.capture.strace.model import Coordinator, Image, Process, remember
from flyology_scapy.capture.strace.syntax import Call
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import KIND_OFFSET, MAGIC, Kind, Sender

_KIND = slice(KIND_OFFSET, KIND_OFFSET + 1)
_DRAIN, _EXPECT_CAPABILITY = bytes([Kind.Drain_Message]), bytes([Kind.Expect_Capability])
_CAPABILITY_READY = bytes([Kind.Capability_Ready])
_COORDINATOR, _AGENT = Sender
_MAXIMUM_LENGTH = 2**32 - 1


class Channels:
    """Collects `records`, each with the time and the file of the current `call`.

    `origins` is shared by the logs that are read together, so that no two coordinators get the same one.
    """

    def __init__(self, origins: set[int]) -> None:
        self.records: list[Record] = []
        self.call = Call(0, 0, b"", b"", 0)
        self.first_cut: Call | None = None
        self.by_authority: dict[Authority, Image] = {}
        self._by_id: dict[int, Coordinator] = {}
        self._origins = origins
        self._late_exit: tuple[Image, Exit] | None = None

    def coordinator_of(self, process: Process | None, authority: Authority, witness: Process) -> Coordinator:
        """Where the log does not tie a process to a coordinator, the coordinator's id does."""
        if process and process.coordinator:
            return process.coordinator
        known = self._by_id.get(authority.coordinator)
        if not known or known.ended or (process and process.certain and known.process):
            first = process or witness
            identity = b"%d %d" % (first.pid, first.first_time_ns)
            while (origin := origin_id(Recorder.Strace, identity)) in self._origins:
                identity += b"'"
            self._origins.add(origin)
            known = Coordinator(origin, process)
            remember(self._by_id, authority.coordinator, known)
        return known

    @property
    def coordinators_ended(self) -> bool:
        return bool(self._by_id) and all(coordinator.ended for coordinator in self._by_id.values())

    def new_image(self, coordinator: Coordinator, authority: Authority) -> Image:
        coordinator.started += 1
        image = Image(coordinator, coordinator.origin | coordinator.started, authority)
        remember(coordinator.images, image, None)
        remember(self.by_authority, authority, image)
        return image

    def forget(self, image: Image) -> None:
        image.ended = True
        image.coordinator.images.pop(image, None)
        if self.by_authority.get(image.authority) is image:
            del self.by_authority[image.authority]

    def event(self, image: Image, sender: Sender, event: Event) -> None:
        if self._late_exit:
            self._release_exit()
        if image.unannounced:
            self._announce(image)
        record = event_record(self.call.time_ns, image.channel, sender, event)
        self.records.append(record._replace(file=self.call.file) if self.call.file else record)

    def _announce(self, image: Image) -> None:
        image.unannounced = False
        self.event(image, _AGENT, Running(*image.authority))

    def note_cut(self) -> None:
        self.first_cut = self.first_cut or self.call

    def data(self, image: Image, sender: Sender, data: bytes, length: int) -> None:
        """`length` bytes crossed the control lane, of which the log holds `data`."""
        flow = image.control[sender]
        if flow.after_hole and not data.startswith(MAGIC):
            data = b""  # the rest of a frame whose start is lost
        for frame in flow.decoder.feed(data):
            self._frame(image, sender, frame)
        flow.after_hole = len(data) < length
        if flow.after_hole:
            self.note_cut()
            start = flow.decoder.finish()
            if start[_KIND] == _EXPECT_CAPABILITY:
                image.coordinator.awaiting_listener = image
            lost = min(length - len(data) + len(start), _MAXIMUM_LENGTH)
            self.event(image, sender, Hole(lost, b"strace cut the string short"))

    def _frame(self, image: Image, sender: Sender, frame: bytes) -> None:
        if self._late_exit and not (sender is _AGENT and self._late_exit[0] is image):
            self._release_exit()
        if image.unannounced and frame[_KIND] == _DRAIN:
            self._announce(image)
        image.unannounced = False  # with any other frame it is a candidate, not the serving image
        if sender is _COORDINATOR:
            if (kind := frame[_KIND]) == _DRAIN:
                self._report_unread(image)
            elif kind == _EXPECT_CAPABILITY:
                image.coordinator.awaiting_listener = image
        elif frame[_KIND] == _CAPABILITY_READY:  # the log may have begun after Expect_Capability
            image.coordinator.awaiting_listener = image
        call = self.call
        self.records.append(
            tuple.__new__(Record, (call.time_ns, image.channel, sender, False, frame, 0, call.file))
        )

    def descriptor(self, image: Image, sender: Sender, event: Descriptor) -> None:
        if sender is _COORDINATOR and image.coordinator.awaiting_listener is image:
            image.coordinator.awaiting_listener = None
        self.event(image, sender, event)

    def _report_unread(self, image: Image) -> None:
        if (unread := image.control[_AGENT].unread) > 0 and image.coordinator.reads_shown:
            self.event(image, _COORDINATOR, Unread(min(unread, _MAXIMUM_LENGTH)))

    def end_flow(self, image: Image, sender: Sender) -> None:
        if rest := image.control[sender].decoder.finish():
            self._frame(image, sender, rest)

    def close(self, image: Image, sender: Sender, how: Closing) -> None:
        flow = image.control[sender]
        if flow.closed:
            return
        flow.closed = True
        self.end_flow(image, sender)
        if sender is _COORDINATOR:
            if how is not Closing.Half_Closed and not image.control[_AGENT].sends_shown:
                self.end_flow(image, _AGENT)
            self._report_unread(image)
        self.event(image, sender, Close(how))

    def exit(self, image: Image, event: Exit) -> None:
        self.forget(image)
        self._release_exit()
        self._late_exit = image, event
        # An untraced agent's last frames are seen only when they are read, which may be after its end. So is
        # one that a traced agent was sending as it died.
        is_all_seen = image.processes and not image.control[_AGENT].cut_off
        if is_all_seen or image.control[_COORDINATOR].closed or not image.greeted:
            self._release_exit()

    def _release_exit(self) -> None:
        if self._late_exit:
            (image, event), self._late_exit = self._late_exit, None
            self.end_flow(image, _AGENT)
            if not image.control[_COORDINATOR].sends_shown:
                self.end_flow(image, _COORDINATOR)
            self.event(image, _AGENT, event)

    def finish(self) -> None:
        self._release_exit()
        for image in self.by_authority.values():
            for sender in Sender:
                if rest := image.control[sender].decoder.finish():
                    self.event(image, sender, Hole(len(rest), b"the log ends inside a frame"))
