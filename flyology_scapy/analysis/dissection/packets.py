"""What only the packets around a record can tell: records alone leave out those of other protocols."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from flyology_scapy.capture.batch import Batch, Ints
from flyology_scapy.capture.exported_pdu import LINK_TYPE, tags
from flyology_scapy.capture.pcap.packets import Packets
from flyology_scapy.capture.source import Capture
from flyology_scapy.files import StrPath

MAXIMUM_REMEMBERED = 500_000  # packets; a record of an older one has no length and no time delta

# `ordinal` counts the packets of every input from 1. A packet that `is_record` holds exactly one.
FACTS = np.dtype(
    [("ordinal", np.int64), ("delta_ns", np.int64), ("length", np.int64), ("is_record", np.bool_)]
)

_TAGS_LENGTHS = np.array([len(tags(0, 0, is_event)) for is_event in (False, True)])


def packet_keys(rows: Batch | Packets) -> Ints:
    return rows.file.astype(np.int64) << 40 | rows.number


class ObservedCapture(Capture):
    """A capture that remembers its latest packets."""

    def __init__(self, *paths: StrPath, follow: bool = False) -> None:
        super().__init__(*paths, follow=follow)
        self._chunks: deque[tuple[Ints, NDArray[np.void]]] = deque()
        self._remembered = 0
        self._last_time_ns: int | None = None

    def facts_of(self, batch: Batch) -> NDArray[np.void]:
        """FACTS of each record's packet."""
        facts = np.zeros(len(batch), f"V{FACTS.itemsize}")
        rows, wanted = np.arange(len(batch)), packet_keys(batch)
        for keys, known in reversed(self._chunks):
            if np.array_equal(keys, wanted) and len(rows) == len(batch):
                return known
            places = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
            found = keys[places] == wanted
            facts[rows[found]] = known.view(facts.dtype)[places[found]]
            rows, wanted = rows[~found], wanted[~found]
            if not len(rows):
                break
        return facts.view(FACTS)

    def _count(self, rows: Batch | Packets) -> None:
        if len(rows):
            self._remember(rows)
        super()._count(rows)

    def _remember(self, rows: Batch | Packets) -> None:
        facts = np.empty(len(rows), FACTS)
        facts["ordinal"] = np.arange(self.packets + 1, self.packets + 1 + len(rows))
        before_ns = rows.time_ns[0] if self._last_time_ns is None else self._last_time_ns
        facts["delta_ns"], self._last_time_ns = (
            np.diff(rows.time_ns, prepend=before_ns),
            int(rows.time_ns[-1]),
        )
        if isinstance(rows, Packets):
            facts["length"], facts["is_record"] = rows.length + rows.missing, rows.link_type == LINK_TYPE
        else:  # a log's records, as `convert` would write them
            facts["length"], facts["is_record"] = rows.length + _TAGS_LENGTHS[rows.is_event * 1], True
        keys = packet_keys(rows)
        if len(self.names) > 1:
            order = np.argsort(keys)
            keys, facts = keys[order], facts[order]
        while self._remembered > MAXIMUM_REMEMBERED:
            self._remembered -= len(self._chunks.popleft()[0])
        self._chunks.append((keys, facts))
        self._remembered += len(keys)
