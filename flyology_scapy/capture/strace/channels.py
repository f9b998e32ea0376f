"""What happens on the lanes, as records."""

from flyology_scapy.capture.doubtful_reads import settles_a_doubt
from flyology_scapy.capture.events import (
    Close,
    Closing,
    Descriptor,
    Event,
    Exit,
    Hole,
    Reached,
    Read,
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
        self._latest_ns = 0  # of the last record

    def coordinator_of(self, process: Process | None, authority: Authority, witness: Process) -> Coordinator:
        """Where the log does not tie a process to a coordinator, the coordinator's id does."""
        if process and process.coordinator:
            return process.coordinator
        known = self._by_id.get(authority.coordinator)
        if not known or known.ended or (process and process.certain and known.process):
            first = process or witness
            identity = b"%d %d" % (first.pid, first.first_time_ns)
            while (origin := origin_id(Recorder.Trace, identity)) in self._origins:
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
        self._append(self.call.time_ns, image, sender, event)

    def _append(self, time_ns: int, image: Image, sender: Sender, event: Event) -> None:
        self._latest_ns = time_ns
        record = event_record(time_ns, image.channel, sender, event)
        self.records.append(record._replace(file=self.call.file) if self.call.file else record)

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
            if sender is _AGENT:
                image.unconfirmed_reply = b""
            start = flow.decoder.finish()
            if start[_KIND] == _EXPECT_CAPABILITY:
                image.coordinator.awaiting_listener = image
            lost = min(length - len(data) + len(start), _MAXIMUM_LENGTH)
            self.event(image, sender, Hole(lost, b"strace cut the string short"))

    def _frame(self, image: Image, sender: Sender, frame: bytes) -> None:
        if self._late_exit and not (sender is _AGENT and self._late_exit[0] is image):
            self._release_exit()
        call = self.call
        if sender is _COORDINATOR:
            image.commanded_ns, image.has_replied = call.time_ns, False
            if (kind := frame[_KIND]) == _DRAIN:
                self._report_unread(image)
            elif kind == _EXPECT_CAPABILITY:
                image.coordinator.awaiting_listener = image
        else:
            image.unconfirmed_reply, image.has_replied = frame, True
            if frame[_KIND] == _CAPABILITY_READY:  # the log may have begun after Expect_Capability
                image.coordinator.awaiting_listener = image
        self._latest_ns = call.time_ns
        self.records.append(
            tuple.__new__(Record, (call.time_ns, image.channel, sender, False, frame, 0, call.file))
        )

    def descriptor(self, image: Image, sender: Sender, event: Descriptor) -> None:
        if sender is _COORDINATOR:
            image.has_replied = False
            if image.coordinator.awaiting_listener is image:
                image.coordinator.awaiting_listener = None
        self.event(image, sender, event)

    def emptied(self, image: Image) -> None:
        """The coordinator's read took the last byte on the control lane."""
        flow = image.control[_AGENT]
        flow.emptied = True
        if not flow.decoder.pending and settles_a_doubt(
            image.unconfirmed_reply, image.commanded_ns, self._read_ns()
        ):
            if self._late_exit and self._late_exit[0] is not image:  # its own waits for any further frames
                self._release_exit()
            self._report_read(image, Reached.Last_Frame)

    def end_of_file(self, image: Image) -> None:
        """The coordinator's read met the end of the control lane."""
        if not image.read_to_the_end:
            image.read_to_the_end = True
            self.end_flow(image, _AGENT)
            self._release_exit()
            self._report_read(image, Reached.End_Of_File)

    def _read_ns(self) -> int:
        """A whole line has the time of the call's entry, and a read may have waited for what it got."""
        return max(self.call.time_ns, self._latest_ns)

    def _report_read(self, image: Image, reached: Reached) -> None:
        image.unconfirmed_reply = b""
        self._append(self._read_ns(), image, _COORDINATOR, Read(reached))

    def _report_read_before_close(self, image: Image) -> None:
        """With no frame after it, nothing else shows whether the coordinator took the last reply."""
        self._release_exit()
        flow = image.control[_AGENT]
        is_in_doubt = image.has_replied and image.unconfirmed_reply and not image.exited_with_zero
        if is_in_doubt and flow.emptied and not flow.decoder.pending:
            self._report_read(image, Reached.Last_Frame)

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
            self._report_read_before_close(image)
            self._report_unread(image)
        self.event(image, sender, Close(how))

    def exit(self, image: Image, event: Exit) -> None:
        self.forget(image)
        image.exited_with_zero = not (event.code or event.signal)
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
