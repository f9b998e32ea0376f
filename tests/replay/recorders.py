"""What each kind of recorder would have kept of a simulated run."""

from flyology_scapy.capture import events
from flyology_scapy.capture.events import Close, Exit, Killer, decode_event, encode_event
from flyology_scapy.capture.records import IMAGE_MASK, Recorder, origin_id
from flyology_scapy.protocol.faults import WireFault
from flyology_scapy.protocol.wire import Sender
from flyology_sim.images import DescriptorFault

UNSEEN = (events.Call, events.Return, events.Task)


def _kept(records, recorder, seen_as):
    origin, kept = origin_id(recorder, b"test"), []
    for record in records:
        if record.is_event:
            event = decode_event(record.data)
            if isinstance(event, UNSEEN) or (event := seen_as(event)) is None:
                continue
            record = record._replace(data=encode_event(event))
        kept.append(record._replace(channel=origin | record.channel & IMAGE_MASK, number=len(kept) + 1))
    return kept


def by_strace(records):
    return _kept(records, Recorder.Strace, lambda event: event)


def by_tap(records):
    def seen_as(event):
        if isinstance(event, Exit) and event.signal:
            return event._replace(killer=Killer.Unknown)
        return None if isinstance(event, events.Unread | events.SpawnFailed) else event

    return _kept(records, Recorder.Tap, seen_as)


def over_tcp(records):
    kept = _kept(records, Recorder.Tcp, lambda event: Close() if isinstance(event, Close | Exit) else None)
    spoken = {
        record.channel for record in kept if not record.is_event and record.sender is Sender.Coordinator
    }
    return [record for record in kept if record.channel in spoken]


def frames_only(records):
    return _kept(records, Recorder.Unknown, lambda event: None)


def with_no_clock(records):
    return [record._replace(time_ns=0) for record in by_strace(records)]


def without_damage(scenario):
    """Only the faults that real peers and lanes can have."""

    def is_real(fault):
        if isinstance(fault, WireFault):
            return fault.action in ("delay", "split")
        return not isinstance(fault, DescriptorFault)

    images = (image._replace(faults=tuple(filter(is_real, image.faults))) for image in scenario.images)
    return scenario._replace(images=tuple(images))
