"""Dissect captures, a batch at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from flyology_scapy.analysis.dissection.dissected import Dissected, Replies
from flyology_scapy.analysis.dissection.fields import FIELDS, Field, field_named
from flyology_scapy.analysis.dissection.frames import Frames
from flyology_scapy.analysis.dissection.packets import ObservedCapture
from flyology_scapy.analysis.dissection.tracker import Tracker
from flyology_scapy.capture.batch import Batch
from flyology_scapy.files import StrPath


class Dissection:
    """Iterate it once, for non-empty `Dissected` batches. Damage raises DamagedCapture after the last.

    `fields` are those that will be asked for: channels are followed only if one of them needs it. `replies`
    collects each request's first reply; filled by an earlier pass, it gives `flyology.response_in` at once.
    `every_record` keeps the events read out of TCP, so that a record's index is the checker's `Place.order`.
    """

    def __init__(
        self,
        *paths: StrPath,
        fields: Iterable[Field | str] = FIELDS,
        follow: bool = False,
        replies: Replies | None = None,
        every_record: bool = False,
    ) -> None:
        wanted = [field_named(field) if isinstance(field, str) else field for field in fields]
        self.capture = ObservedCapture(*paths, follow=follow)
        self.records = 0  # given so far
        self._replies, self._every_record = replies, every_record
        self._tracker = Tracker() if replies or any(field.is_stateful for field in wanted) else None

    def __iter__(self) -> Iterator[Dissected]:
        return self.of(self.capture)

    def of(self, batches: Iterable[Batch]) -> Iterator[Dissected]:
        """`batches` are those of `capture`, perhaps by way of a progress bar."""
        for batch in batches:
            frames, facts = Frames(batch), self.capture.facts_of(batch)
            # An event read out of TCP moves its channel, but is no packet, so Wireshark cannot show it.
            is_shown = facts["is_record"] | ~batch.is_event | self._every_record
            indices = self.records - 1 + np.cumsum(is_shown)
            notes = self._tracker.follow(frames, indices) if self._tracker else None
            dissected = Dissected(frames, indices, facts, self.capture.first_time_ns, notes, self._replies)
            if not is_shown.all():
                dissected = dissected.take(is_shown)
            if len(dissected):
                self.records += len(dissected)
                if self._replies:
                    self._replies.add(dissected)
                yield dissected
