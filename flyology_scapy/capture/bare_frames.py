"""Channels for records that name none, as Scapy and other tools write them."""

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.capture.batch import Batch, Ints, gather
from flyology_scapy.capture.columns import Columns, changes
from flyology_scapy.capture.events import PREFIX_LENGTH, EventType
from flyology_scapy.capture.records import DEFAULT_CHANNEL, IMAGE_MASK, Recorder, origin_id
from flyology_scapy.protocol.wire import AUTHORITY_BYTES, HEADER, HEADER_LENGTH, Kind

MAXIMUM_AUTHORITIES = 131_072  # beyond this, the older half is forgotten

_AUTHORITY = np.dtype("V24")
_OPENING_EVENTS = (EventType.Spawn, EventType.Spawn_Failed, EventType.Running)
_NO_AUTHORITY = origin_id(Recorder.Unknown, b"") | IMAGE_MASK  # for bytes that come before any frame


class ChannelsByAuthority:
    """A new authority opens a channel, unless its frame carries on the latest channel: then it is forged.

    Forged frames, undecodable bytes and events that name no authority stay on the latest channel.
    """

    def __init__(self) -> None:
        self._channels: dict[bytes, int] = {}
        self._opened = 0
        self._latest = _NO_AUTHORITY
        self._sequences: dict[int, int] = {}  # the last one, by lane

    def assign(self, batch: Batch) -> None:
        rows = np.flatnonzero(batch.channel == DEFAULT_CHANNEL)
        if not len(rows):
            return
        start, length, is_event = batch.start[rows], batch.length[rows], batch.is_event[rows]
        headers = Columns(batch.buffer, start, HEADER)
        is_frame = ~is_event & headers.are_valid() & (length - HEADER_LENGTH == headers["length"])
        is_spawn = is_event & (length >= PREFIX_LENGTH + _AUTHORITY.itemsize)
        is_spawn[is_spawn] = np.isin(batch.buffer[start[is_spawn] + 1], _OPENING_EVENTS)
        named = is_frame | is_spawn
        sequence = (headers["sequence"] * is_frame)[named]
        opens = (is_spawn | (headers["kind"] == Kind.Hello) & (headers["sequence"] == 1))[named]
        at = (start + np.where(is_event, PREFIX_LENGTH, AUTHORITY_BYTES.start))[named]
        before = np.array([self._latest], np.uint64)
        channels = self._of_named(
            gather(batch.buffer, at, _AUTHORITY), opens, sequence, batch.sender[rows[named]]
        )
        batch.channel[rows] = np.concatenate([before, channels])[np.cumsum(named)]

    def _of_named(
        self,
        authorities: NDArray[np.void],
        opens: NDArray[np.bool_],
        sequence: NDArray[np.uint64],
        sender: NDArray[np.uint8],
    ) -> NDArray[np.uint64]:
        if not len(authorities):
            return np.zeros(0, np.uint64)
        firsts = np.flatnonzero(changes(*authorities.view(np.uint64).reshape(-1, 3).T))
        counts = np.diff(firsts, append=len(authorities))
        names = authorities[firsts].tolist()
        # The usual case needs no sequence numbers: every new authority begins with Hello.
        opening = dict(zip(reversed(names), opens[firsts][::-1].tolist(), strict=True))
        new = [name for name in dict.fromkeys(names) if name not in self._channels]
        if all(map(opening.__getitem__, new)):
            self._open(new)
            channels = np.fromiter(map(self._channels.__getitem__, names), np.uint64).repeat(counts)
            self._sequences.update(zip(_lanes(channels, sender).tolist(), sequence.tolist(), strict=True))
        else:
            rows = zip(authorities.tolist(), opens.tolist(), sequence.tolist(), sender.tolist(), strict=True)
            channels = np.fromiter((self._of_one(*row) for row in rows), np.uint64)
        self._latest = int(channels[-1])
        self._forget_oldest()
        return channels

    def _of_one(self, authority: bytes, opens: bool, sequence: int, sender: int) -> int:
        if authority not in self._channels:
            due = self._sequences.get((self._latest & IMAGE_MASK) * 2 + sender, 0) + 1
            if opens or self._latest == _NO_AUTHORITY or sequence != due:
                self._open([authority])
        self._latest = self._channels.get(authority, self._latest)
        self._sequences[(self._latest & IMAGE_MASK) * 2 + sender] = sequence
        return self._latest

    def _open(self, authorities: list[bytes]) -> None:
        origins = {name: origin_id(Recorder.Unknown, name) for name in {each[:8] for each in authorities}}
        for image, authority in enumerate(authorities, self._opened + 1):
            self._channels[authority] = origins[authority[:8]] | image
        self._opened += len(authorities)

    def _forget_oldest(self) -> None:
        if len(self._channels) > MAXIMUM_AUTHORITIES:
            self._channels = dict(list(self._channels.items())[-MAXIMUM_AUTHORITIES // 2 :])
            self._sequences = dict(list(self._sequences.items())[-MAXIMUM_AUTHORITIES:])


def _lanes(channels: NDArray[np.uint64], sender: NDArray[np.uint8]) -> Ints:
    return (channels & IMAGE_MASK).astype(np.int64) * 2 + sender
