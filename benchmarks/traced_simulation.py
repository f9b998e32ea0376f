"""A simulated run as `flyshark trace` would record it, with the coordinator's reads and failed sends."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from unittest.mock import patch

from flyology_scapy.capture.doubtful_reads import settles_a_doubt
from flyology_scapy.capture.events import (
    Call,
    Carried,
    Close,
    Descriptor,
    Exit,
    Reached,
    Read,
    Return,
    SendFailed,
    Task,
    event_record,
)
from flyology_scapy.capture.records import Record
from flyology_scapy.protocol.frame import decode, encode
from flyology_scapy.protocol.wire import KIND_OFFSET, Kind, Sender
from flyology_sim.hosts import virtual
from flyology_sim.hosts.interface import Listener
from flyology_sim.hosts.journal import Fact, Fired, Transition
from flyology_sim.hosts.virtual_sockets import VirtualCapabilityLane, VirtualControlLane
from flyology_sim.scenarios.model import Scenario
from flyology_sim.scenarios.run import Run
from flyology_sim.simulation import simulate

SERIAL_DIGITS = 8  # every failure text ends with this many, for the caller to fill in

_DETAILS = (b", request ", b": no route to db-", b" at /srv/app/releases/", b" [pool exhausted] trace=")
_UNSEEN = (Fact, Fired, Transition, Call, Return, Task)
_COORDINATOR, _AGENT = Sender


class _ControlLane(VirtualControlLane):
    """Journals each read that empties the lane or meets its end, and each failed send."""

    def write(self, data: bytes) -> None:
        if data[KIND_OFFSET] == Kind.Failure_Message:
            frame = decode(data)[1]
            detail = _DETAILS[self._kernel.now_ns % len(_DETAILS)] + b"0" * SERIAL_DIGITS
            data = encode(frame._replace(payload=frame.payload + detail))
        try:
            super().write(data)
        except BrokenPipeError:
            self._note(SendFailed(data[KIND_OFFSET]))
            raise

    def read(self, size: int) -> bytes | None:
        if not self._unread and self._at_eof:
            self._note(Read(Reached.End_Of_File))
        elif 0 < len(self._unread) <= size:
            self._note(Read(Reached.Last_Frame))
        return super().read(size)

    def _note(self, event: Read | SendFailed) -> None:
        if self._sender is _COORDINATOR:
            self._journal.add(self._image, event, _COORDINATOR)


class _CapabilityLane(VirtualCapabilityLane):
    def send(self, marker: bytes, carried: tuple[Carried, ...], listener: Listener | None) -> None:
        try:
            super().send(marker, carried, listener)
        except BrokenPipeError:
            self._journal.add(self._image, SendFailed(0), _COORDINATOR)
            raise


def simulate_traced(scenario: Scenario, seed: int) -> Run:
    with patch.multiple(virtual, VirtualControlLane=_ControlLane, VirtualCapabilityLane=_CapabilityLane):
        return simulate(scenario, seed)


@dataclass
class _Exchange:
    commanded_ns: int = 0
    reply: bytes = b""
    is_read_due_at_close: bool = False
    has_replied: bool = False
    has_ended: bool = False


def traced_records(run: Run, start_ns: int) -> Iterator[Record]:
    """Only the reads that settle a doubt are kept. A record's channel is its image's number."""
    exchanges: dict[int, _Exchange] = defaultdict(_Exchange)
    for time_ns, image, sender, item in run.journal.framed():
        if isinstance(item, _UNSEEN):
            continue
        time_ns, exchange = start_ns + time_ns, exchanges[image]
        match item:
            case bytes():
                exchange.has_replied, exchange.is_read_due_at_close = sender is _AGENT, False
                if sender is _AGENT:
                    exchange.reply = item
                else:
                    exchange.commanded_ns = time_ns
                yield Record(time_ns, image, sender, False, item)
                continue
            case Read(Reached.Last_Frame):
                if not settles_a_doubt(exchange.reply, exchange.commanded_ns, time_ns):
                    exchange.is_read_due_at_close = exchange.has_replied
                    continue
            case Read() if exchange.has_ended:
                continue
            case Read():
                exchange.has_ended, exchange.is_read_due_at_close = True, False
            case Descriptor() | Exit(0, 0):
                exchange.has_replied = exchange.is_read_due_at_close = False
            case Close() if sender is _COORDINATOR and exchange.is_read_due_at_close:
                yield event_record(time_ns, image, sender, Read(Reached.Last_Frame))
        yield event_record(time_ns, image, sender, item)
