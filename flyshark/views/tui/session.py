"""What the terminal UI shows. Reading and filtering go on in threads, and the UI looks in on them."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from threading import Event, Thread
from typing import TYPE_CHECKING

import numpy as np

from flyology_scapy.analysis.check.results import Finding, ImageTask, Transaction
from flyology_scapy.analysis.narrow import belonging_to
from flyology_scapy.capture.records import IMAGE_MASK
from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath
from flyshark.views.archive import Archive
from flyshark.views.excerpt import excerpts
from flyshark.views.tui.shelf import Shelf

if TYPE_CHECKING:
    from flyology_scapy.analysis.filters import DisplayFilter
    from flyshark.views.inference import Inference

_POLL_S = 0.05


def _transaction_keys(each: Transaction) -> tuple[int, ...]:
    return (
        each.start.order,
        each.end.order,
        each.channel,
        each.previous_channel or each.channel,
        each.troubled,
    )


class Session:
    """Reads as far as the first records, then waits for `proceed`, so that the first screen comes first."""

    def __init__(self, *paths: StrPath) -> None:
        self.archive = archive = Archive(*paths)
        self.names, self.totals = archive.checking.names, archive.checking.totals
        self.transactions = Shelf(archive.spool, Transaction, _transaction_keys, 5)
        self.findings = Shelf(archive.spool, Finding, lambda each: (each.place.order,), 1)
        self.error: Exception | None = None  # what cut the reading short
        self.begun, self.proceed, self.done = Event(), Event(), Event()
        self.is_closed = False
        # A daemon, since it may be waiting on a pipe when the user quits.
        Thread(target=self._read, daemon=True).start()

    def close(self) -> None:
        self.is_closed = True
        self.proceed.set()
        self.archive.spool.close()

    def findings_at(self, order: int) -> list[Finding]:
        index = self.findings.index
        first, end = (bisect_left(index[:, 0], each) for each in (order, order + 1))
        return sorted(map(self.findings.item, index[first:end]), key=lambda each: -each.severity)

    def transaction_at(self, order: int) -> Transaction | None:
        """The one under way on this record's channel, else the one that began that channel."""
        channel, index = self.archive.record(order).batch.channel.item(), self.transactions.index
        starts, ends, own, previous = index.T[:4]
        is_operator = own & ~np.uint64(IMAGE_MASK) == channel
        is_open = (
            (starts <= order) & (ends >= order) & ((own == channel) | (previous == channel) | is_operator)
        )
        for fits in (is_open, (own == channel) & (starts <= order), is_operator & (starts == order + 1)):
            if len(rows := np.flatnonzero(fits)):
                return self.transactions.item(index[rows[-1]])
        return None

    def inferred_tasks(self, transaction: Transaction) -> list[ImageTask]:
        """Slow enough for a thread."""
        (excerpt,) = excerpts(self.archive, [transaction], since=transaction.start.order)
        self._inference.complete(excerpt)
        return [excerpt.entry(life) for life in excerpt.lives.values() if life.task.inferred]

    @cached_property
    def _inference(self) -> "Inference":
        from flyshark.views.inference import Inference

        return Inference(self.archive)

    def _read(self) -> None:
        try:
            self._shelve()
            self.archive.checking.require_whole()
        except Exception as error:  # raised again by the UI, unless it is one to show
            self.error = error
        finally:
            self.transactions.sort()
            self.findings.sort()
            self.done.set()
            self.begun.set()

    def _shelve(self) -> None:
        for settled in self.archive.checking:
            self.transactions.add(settled.transactions())
            self.findings.add(settled.findings)
            if len(self.archive):
                self.begun.set()
                self.proceed.wait()
            if self.is_closed:
                raise FlysharkError("closed")


class Selection:
    """The orders of the records that pass a filter and belong to a transaction; of all, with neither."""

    def __init__(
        self,
        session: Session,
        display_filter: "DisplayFilter | None" = None,
        followed: Transaction | None = None,
    ) -> None:
        self._session, self.filter, self.followed = session, display_filter, followed
        self.is_everything = not (display_filter or followed)
        self._orders = array("q")
        self.examined = 0  # records
        self.error: Exception | None = None
        self.done, self.cancelled = Event(), Event()
        if self.is_everything:
            self.done = session.done
        else:
            Thread(target=self._select, daemon=True).start()

    def __len__(self) -> int:
        return len(self._session.archive if self.is_everything else self._orders)

    def __getitem__(self, position: int) -> int:
        return position if self.is_everything else self._orders[position]

    def position(self, order: int) -> int:
        """Of the first record at or after this order."""
        return order if self.is_everything else bisect_left(self._orders, order)

    def has(self, order: int) -> bool:
        return (position := self.position(order)) < len(self) and self[position] == order

    def has_examined(self, order: int) -> bool:
        return self.is_everything or self.done.is_set() or self.examined > order

    def _select(self) -> None:
        try:
            for number in self._pieces():
                piece = self._session.archive.uncached_piece(number)
                wanted = self.filter.mask(piece) if self.filter else np.ones(len(piece), np.bool_)
                if self.followed:
                    wanted &= belonging_to(self.followed, piece.batch, piece.indices)
                self._orders.frombytes(piece.indices[wanted].tobytes())
                self.examined = int(piece.indices[-1]) + 1
        except Exception as error:
            self.error = error
        finally:
            self.done.set()

    def _pieces(self) -> Iterator[int]:
        session, archive, followed = self._session, self._session.archive, self.followed
        number = archive.piece_of(followed.start.order) if followed else 0
        # A request's reply may be yet to come.
        is_early = self.filter and any(field.name == "flyology.response_in" for field in self.filter.fields)
        while not (self.cancelled.is_set() or session.is_closed):
            is_whole = session.done.is_set()
            if followed and archive.starts[number] > followed.end.order:
                return
            if number < len(archive.starts) - 1 and (is_whole or not is_early):
                yield number
                number += 1
            elif is_whole:
                return
            else:
                self.cancelled.wait(_POLL_S)
