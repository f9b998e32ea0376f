"""Large realistic inputs, written quickly. Each has about `frames` frames, in whole upgrades.

Every upgrade promotes its candidate and drains the previous image, as in the `upgrade_promote` recording.
The same arguments always give the same file.
"""

from collections.abc import Iterable, Iterator
from struct import pack

import numpy as np

from flyology_scapy.capture.batch import SLACK, Batch, Ints, Octets, Rows, scatter, spans
from flyology_scapy.capture.events import (
    PREFIX_LENGTH,
    Close,
    Descriptor,
    EventType,
    Exit,
    Spawn,
    event_record,
)
from flyology_scapy.capture.exported_pdu import BYTE_ORDER_MAGIC, ENHANCED_PACKET_BLOCK, SECTION_BLOCK
from flyology_scapy.capture.records import (
    DEFAULT_CHANNEL,
    IMAGE_MASK,
    ORIGIN_SHIFT,
    Record,
    Recorder,
    origin_id,
)
from flyology_scapy.capture.tcp.segments import ACK, FIN, SYN
from flyology_scapy.capture.writer import write_capture
from flyology_scapy.files import StrPath, replacing
from flyology_scapy.protocol.frame import Authority, Frame, encode
from flyology_scapy.protocol.payloads import Provision, encode_payload
from flyology_scapy.protocol.wire import HEADER, Kind, Sender, sender_of

FRAMES_PER_UPGRADE = 13

_UPGRADES_PER_BATCH = 2048
_START_NS, _STEP_NS = 1_700_000_000 * 10**9, 100_000
_CANDIDATE, _PREVIOUS = 0, 1  # in the template, as channels
_FAULTY_FIELDS = ("magic", "version", "kind", "reserved", "coordinator", "sequence")
_OTHER_PACKETS_PER_CONNECTION = 20


def write_upgrades(path: StrPath, frames: int) -> None:
    """One coordinator's successive upgrades in the capture format, with events."""
    write_capture(path, upgrades(frames))


def write_bare_frames(path: StrPath, frames: int) -> None:
    """The same frames with no events and no channels, as Scapy writes them."""

    def bare(batch: Batch) -> Batch:
        batch.channel[:] = DEFAULT_CHANNEL
        return batch.take(~batch.is_event)

    write_capture(path, map(bare, upgrades(frames)))


def write_interleaved(path: StrPath, frames: int, coordinators: int = 200) -> None:
    """Many coordinators upgrading at once, in the capture format."""
    write_capture(path, upgrades(frames, coordinators))


def write_violations(path: StrPath, frames: int, share: float = 0.1) -> None:
    """The capture format, with one header field spoilt in this share of the frames."""
    write_capture(path, _spoilt(upgrades(frames), share))


def write_tcp(
    path: StrPath, frames: int, *, coordinators: int = 4, rough: bool = False, pcapng: bool = False
) -> None:
    """A TCP connection for each image, with its handshake, an ACK for each frame, and FINs.

    If `rough`, a third of the frames are split, 1% of segments are repeated and 1% come late. None is lost.
    """
    flights = _over_tcp(upgrades(frames, coordinators))
    _write_ethernet(path, _roughened(flights) if rough else flights, pcapng)


def write_mixed(path: StrPath, packets: int, share: float = 0.01, pcapng: bool = False) -> None:
    """About this many `packets`. This share is Flyology over TCP, and the rest other TCP connections."""
    frames = round(packets * share * FRAMES_PER_UPGRADE / (2 * FRAMES_PER_UPGRADE + 7))
    _write_ethernet(path, _diluted(_over_tcp(upgrades(frames)), share), pcapng)


def _template() -> Batch:
    provision = Provision(digest=bytes(range(32)))
    payloads = {Kind.Provision: encode_payload(provision)}
    payloads |= dict.fromkeys((Kind.Prepared_Message, Kind.Ready_Message), encode_payload(provision.proof))
    sequences = [0, 0]

    def frames(image: int, *kinds: Kind) -> Iterator[Record]:
        for kind in kinds:
            sequences[sender := sender_of(kind)] += 1
            frame = Frame(kind, Authority(1, 1, 1), sequences[sender], payloads.get(kind, b""))
            yield Record(0, image, sender, False, encode(frame))

    return Batch.from_records(
        [
            event_record(0, _CANDIDATE, Sender.Coordinator, Spawn(1, 1, 1, 4242, b"/srv/demo/server")),
            *frames(_CANDIDATE, Kind.Hello, Kind.Acknowledgment, Kind.Provision),
            *frames(_CANDIDATE, Kind.Expect_Capability, Kind.Capability_Ready),
            event_record(0, _CANDIDATE, Sender.Coordinator, Descriptor()),
            *frames(_CANDIDATE, Kind.Capability_Adopted, Kind.Prepared_Message, Kind.Start_Canary_Message),
            *frames(_CANDIDATE, Kind.Ready_Message, Kind.Promote_Message, Kind.Acknowledgment),
            *frames(_PREVIOUS, Kind.Drain_Message, Kind.Drained_Message),
            event_record(0, _PREVIOUS, Sender.Agent, Exit()),
            event_record(0, _PREVIOUS, Sender.Coordinator, Close()),
        ]
    )


def upgrades(frames: int, coordinators: int = 1) -> Iterator[Batch]:
    """The records that every input here is made from."""
    template, random = _template(), np.random.default_rng(1)
    size, steps = len(template.buffer) - SLACK, len(template)
    origins = np.array([origin_id(Recorder.Trace, b"%d" % index) for index in range(coordinators)], np.uint64)
    total = max(frames // FRAMES_PER_UPGRADE, 1)
    per_batch = max(_UPGRADES_PER_BATCH // coordinators, 1) * coordinators
    written = 0
    for first in range(0, total, per_batch):
        count = min(per_batch, total - first)
        copy, step = np.divmod(np.arange(count * steps), steps)
        turn, coordinator = np.divmod(first + copy, coordinators)
        batch = template.take(step)
        batch.buffer = np.append(np.tile(template.buffer[:size], count), template.buffer[size:])
        batch.start += copy * size
        upgrade = turn + 1 - batch.channel.astype(np.int64)
        named = ~batch.is_event | (batch.buffer[batch.start + 1] == EventType.Spawn)
        at = batch.start + np.where(batch.is_event, PREFIX_LENGTH, HEADER.by_name["coordinator"].offset)
        authorities = np.column_stack([coordinator + 17, upgrade, upgrade]).astype(">u8")
        scatter(batch.buffer, at[named], authorities[named].view(np.uint8))
        batch.channel = origins[coordinator] | ((upgrade - 1) * coordinators + coordinator + 1).astype(
            np.uint64
        )
        moment = random.random((count, steps)).cumsum(axis=1).ravel() + turn * steps
        order = np.argsort(moment)
        batch = batch.take(order[upgrade[order] > 0])
        batch.number = np.arange(written, written + len(batch)) + 1
        batch.time_ns = _START_NS + batch.number * _STEP_NS // coordinators
        written += len(batch)
        yield batch


def _spoilt(batches: Iterable[Batch], share: float) -> Iterator[Batch]:
    random = np.random.default_rng(2)
    last_bytes = [field.offset + field.size - 1 for field in HEADER.fields if field.name in _FAULTY_FIELDS]
    for batch in batches:
        starts = batch.start[~batch.is_event & (random.random(len(batch)) < share)]
        batch.buffer[starts + random.choice(last_bytes, len(starts))] ^= 0x04
        yield batch


class _Flight(Rows):
    """Segments to write. The rows' bytes are their payloads."""

    column_types = dict.fromkeys(
        ("start", "length", "host", "connection", "sender", "seq", "ack", "flags"), np.int64
    )

    host: Ints
    connection: Ints
    sender: Ints
    seq: Ints
    ack: Ints
    flags: Ints


def _over_tcp(batches: Iterable[Batch]) -> Iterator[_Flight]:
    sent = np.zeros((0, 2), np.int64)  # by connection and sender
    for batch in batches:
        event = batch.buffer[batch.start + 1] * batch.is_event
        opens, closes = event == EventType.Spawn, np.isin(event, (EventType.Exit, EventType.Close))
        counts = np.select([opens, closes | ~batch.is_event], [3, 2], 0)
        row = np.arange(len(batch)).repeat(counts)
        step = np.arange(len(row)) - (counts.cumsum() - counts)[row]
        sender = batch.sender[row] ^ step & 1
        flags = np.where(
            opens[row], np.array([SYN, SYN | ACK, ACK])[step], ACK | FIN * (closes[row] & (step == 0))
        )
        length = batch.length[row] * (~batch.is_event[row] & (step == 0))
        connection = (batch.channel[row] & IMAGE_MASK).astype(np.int64)
        sent = np.pad(sent, ((0, max(connection.max() + 1 - len(sent), 0)), (0, 0)))
        used = (length + (flags & (SYN | FIN) != 0))[:, None] * (sender[:, None] == np.arange(2))
        order = np.argsort(connection, kind="stable")
        earlier = used[order].cumsum(axis=0) - used[order]
        before = sent[connection] + (connection * 2_654_435_761)[:, None] * np.array([1, 3])
        before[order] += earlier - earlier[connection[order].searchsorted(connection[order])]
        np.add.at(sent, connection, used)
        yield _Flight(
            batch.buffer,
            start=batch.start[row],
            length=length,
            host=batch.channel[row] >> ORIGIN_SHIFT & 0xFF_FFFF,
            connection=connection,
            sender=sender,
            seq=np.where(sender, before[:, 1], before[:, 0]),
            ack=np.where(sender, before[:, 0], before[:, 1]) * (flags & ACK != 0),
            flags=flags,
        )


def _roughened(flights: Iterable[_Flight]) -> Iterator[_Flight]:
    random = np.random.default_rng(3)
    for whole in flights:
        cut = (
            random.integers(1, HEADER.size, len(whole))
            * (whole.length > 0)
            * (random.random(len(whole)) < 1 / 3)
        )
        row = np.arange(len(whole)).repeat(1 + (cut > 0))
        flight, second = whole.take(row), np.flatnonzero(np.diff(row) == 0) + 1
        flight.length[second - 1] = size = cut[row[second]]
        flight.start[second] += size
        flight.seq[second] += size
        flight.length[second] -= size
        with_data = np.flatnonzero(flight.length)
        row = np.append(np.arange(len(flight)), random.choice(with_data, len(with_data) // 100))
        moment = row.astype(float)
        moment[len(flight) :] += 5.5
        moment[random.choice(with_data, len(with_data) // 100)] += 3.5
        yield flight.take(row[np.argsort(moment)])


def _diluted(flights: Iterable[_Flight], share: float) -> Iterator[_Flight]:
    random = np.random.default_rng(4)
    noise = random.integers(0, 256, 1 << 20, np.uint8)
    others = 0
    for flight in flights:
        for first in range(0, len(flight), per_part := max(round(50_000 * share), 1)):
            ours = flight.take(slice(first, first + per_part))
            count = round(len(ours) * (1 - share) / share)
            connection, step = np.divmod(np.arange(others, others + count), _OTHER_PACKETS_PER_CONNECTION)
            others += count
            size, sender = 40 + connection * 7919 % 900, step & 1
            sent = 1 + np.maximum(step // 2 - 1, 0) * size
            rest = _Flight(
                noise,
                start=random.integers(0, len(noise) - 2048, count),
                length=size * ((step > 1) & (sender == 0)),
                host=np.ones(count),
                connection=connection,
                sender=sender,
                seq=np.where(step > 1, np.where(sender, 1, sent), 0),
                ack=np.where(sender, sent + size * (step > 1), step > 1),
                flags=np.select([step == 0, step == 1], [SYN, SYN | ACK], ACK),
            )
            moment = np.append(np.linspace(0, count, len(ours)), np.arange(count) - step + step * 10.0)
            yield _Flight.concatenate([ours, rest]).take(np.argsort(moment, kind="stable"))


def _ethernet_headers(flight: _Flight) -> Octets:
    ip_and_tcp = pack(">BBHHHBBH8x12xBxHI", 0x45, 0, 0, 0, 0x4000, 64, 6, 0, 0x50, 0xFFFF, 0)
    headers = np.tile(np.frombuffer(bytes(12) + b"\x08\0" + ip_and_tcp, np.uint8), (len(flight), 1))
    hosts = 0x0A00_0000 | flight.host, 0xC0A8_0001 + flight.connection // 28_000
    ports = 7000, 32_768 + flight.connection % 28_000
    for offset, size, values in (
        (16, 2, flight.length + len(ip_and_tcp)),
        (26, 4, np.where(flight.sender, hosts[1], hosts[0])),
        (30, 4, np.where(flight.sender, hosts[0], hosts[1])),
        (34, 2, np.where(flight.sender, ports[1], ports[0])),
        (36, 2, np.where(flight.sender, ports[0], ports[1])),
        (38, 4, flight.seq),
        (42, 4, flight.ack),
        (47, 1, flight.flags),
    ):
        headers[:, offset : offset + size].view(f">u{size}")[:, 0] = values
    return headers


def _write_ethernet(path: StrPath, flights: Iterable[_Flight], pcapng: bool) -> None:
    written = 0
    with replacing(path) as file:
        if pcapng:
            file.write(pack("<IIIHHqI", SECTION_BLOCK, 28, BYTE_ORDER_MAGIC, 1, 0, -1, 28))
            file.write(pack("<IIHHII", 1, 20, 1, 0, 0, 20))
        else:
            file.write(pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 262_144, 1))
        for flight in flights:
            headers = _ethernet_headers(flight)
            length = flight.length + headers.shape[1]
            time_us = (_START_NS + np.arange(written, written + len(flight)) * _STEP_NS) // 1000
            written += len(flight)
            size = 32 + length + -length % 4 if pcapng else 16 + length
            clock = np.divmod(time_us, 1 << 32 if pcapng else 10**6)
            lead = (ENHANCED_PACKET_BLOCK, size, 0) if pcapng else ()
            words = np.column_stack(np.broadcast_arrays(*lead, *clock, length, length)).astype("<u4")
            headers = np.hstack([words.view(np.uint8), headers])
            starts = size.cumsum() - size
            data = np.zeros(size.sum(), np.uint8)
            scatter(data, starts, headers)
            payloads = flight.buffer[spans(flight.start, flight.length)]
            data[spans(starts + headers.shape[1], flight.length)] = payloads
            if pcapng:
                scatter(data, starts + size - 4, size.astype("<u4")[:, None].view(np.uint8))
            file.write(data.data)
