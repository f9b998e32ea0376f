"""Cut a capture down to one transaction, with the previous image's drain."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from flyology_scapy.analysis.check.checking import Checking, Report, collect
from flyology_scapy.analysis.check.results import Transaction
from flyology_scapy.capture.batch import Batch, Ints, Mask
from flyology_scapy.capture.events import Running, event_record
from flyology_scapy.capture.records import IMAGE_MASK, Record
from flyology_scapy.capture.source import Capture
from flyology_scapy.files import StrPath
from flyology_scapy.protocol.wire import Sender


def upgrade_records(
    paths: Sequence[StrPath], upgrade: int, found: Callable[[Report], object] = lambda _: None
) -> Iterator[Record]:
    """The records of each transaction with this upgrade id. They keep their packet numbers.

    Where a transaction ends is known only after it, so files are read twice, and a pipe is kept in memory.
    `found` is given the check of those transactions, before the first record.
    """
    capture = Capture(*paths)
    is_rereadable = capture.bytes_total is not None and "-" not in paths
    kept: list[Batch] = []

    def keeping(source: Capture) -> Iterator[Batch]:
        for batch in source:
            kept.append(batch.compact())
            yield batch

    checking = Checking(capture, upgrade, iter if is_rereadable else keeping)
    report = collect(checking)
    if not (transactions := report.transactions):
        checking.require_whole()
    found(report)
    yield from announced(_records_of(transactions, Capture(*paths) if is_rereadable else kept), transactions)
    if checking.damage:
        raise checking.damage


def belonging_to(transaction: Transaction, batch: Batch, orders: Ints) -> Mask:
    """Which records are the transaction's, the operator's or the previous image's, while it lasts."""
    own = transaction.channel
    channels = np.array([own, own & ~IMAGE_MASK, transaction.previous_channel or own], np.uint64)
    is_within = (orders >= transaction.start.order) & (orders <= transaction.end.order)
    return is_within & np.isin(batch.channel, channels)


def _records_of(transactions: list[Transaction], batches: Iterable[Batch]) -> Iterator[Record]:
    first_order = 0
    for batch in batches:
        orders = np.arange(first_order, first_order + len(batch))
        wanted = np.zeros(len(batch), np.bool_)
        for each in transactions:
            if each.start.order <= orders[-1] and each.end.order >= first_order:
                wanted |= belonging_to(each, batch, orders)
        yield from batch.take(wanted)
        first_order += len(batch)


def announced(records: Iterable[Record], transactions: list[Transaction]) -> Iterator[Record]:
    """With a Running event before the first record of each previous image."""
    unannounced = {t.previous_channel: t.previous for t in transactions if t.previous}
    for record in records:
        if previous := unannounced.pop(record.channel, None):
            running = event_record(record.time_ns, record.channel, Sender.Agent, Running(*previous))
            yield running._replace(number=record.number, file=record.file)
        yield record
