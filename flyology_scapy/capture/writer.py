"""Write batches in the capture format."""

from collections.abc import Iterable

import numpy as np

from flyology_scapy.capture.batch import Batch, Octets, gather, scatter
from flyology_scapy.capture.exported_pdu import FILE_HEADER, NAME_TAGS, packet_block, tags
from flyology_scapy.capture.records import IMAGE_MASK, ORIGIN_SHIFT, Record
from flyology_scapy.files import StrPath, replacing
from flyology_scapy.protocol.wire import Sender

_TIME_OFFSET, _TAGS_OFFSET = 12, 28  # in a block


def write_capture(path: StrPath, batches: Iterable[Batch], inputs: Iterable[StrPath] = ()) -> int:
    """Returns the number of packets. `-` is stdout. Refuses to write over one of `inputs`."""
    count = 0
    with replacing(path, inputs) as file:
        file.write(FILE_HEADER)
        for batch in batches:
            file.write(packet_blocks(batch).data)
            file.flush()
            count += len(batch)
    return count


def packet_blocks(batch: Batch) -> Octets:
    """`packet_block` of every record. Records of one size differ in few places, so they share a pattern."""
    if not len(batch):
        return np.zeros(0, np.uint8)
    shape = batch.length * 2 + batch.is_event
    order = np.argsort(shape.astype(np.min_scalar_type(shape.max())), kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(shape[order])) + 1)
    matrices = [_blocks_of_one_shape(batch.take(rows)) for rows in groups]
    sizes = np.empty(len(batch), np.int64)
    sizes[order] = np.repeat([matrix.shape[1] for matrix in matrices], [len(rows) for rows in groups])
    ends = np.cumsum(sizes)
    blocks = np.empty(ends[-1], np.uint8)
    for rows, matrix in zip(groups, matrices, strict=True):
        scatter(blocks, ends[rows] - matrix.shape[1], matrix)
    return blocks


def _blocks_of_one_shape(batch: Batch) -> Octets:
    length, is_event = int(batch.length[0]), bool(batch.is_event[0])
    pattern = packet_block(Record(0, 0, Sender.Coordinator, is_event, bytes(length)))
    blocks = np.tile(np.frombuffer(pattern, np.uint8), (len(batch), 1))
    time = blocks[:, _TIME_OFFSET:].view("<u4")
    time[:, 0], time[:, 1] = batch.time_ns >> 32, batch.time_ns & 0xFFFF_FFFF
    origin, image = batch.channel >> ORIGIN_SHIFT, batch.channel & IMAGE_MASK
    values = blocks[:, _TAGS_OFFSET + len(NAME_TAGS[is_event]) :].view(">u4")[:, 1::2]
    values[:, 0], values[:, 1] = np.where(batch.sender, image, origin), np.where(batch.sender, origin, image)
    values[:, 2] = batch.sender
    if length:
        at = _TAGS_OFFSET + len(tags(0, 0, is_event))
        data = gather(batch.buffer, batch.start, f"V{length}")
        blocks[:, at : at + length] = data.view(np.uint8).reshape(-1, length)
    return blocks
