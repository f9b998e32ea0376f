"""The three pages: each a list, and below it the line under the cursor in full."""

import asyncio

import numpy as np
from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import Static, Tree

from flyology_scapy.analysis.check.results import Transaction
from flyology_scapy.analysis.dissection import Detail, details, summaries
from flyology_scapy.capture.batch import Ints
from flyshark.views.tui import lines
from flyshark.views.tui.session import Selection, Session
from flyshark.views.tui.widgets import Fields, Hex, Listing

_LINGER_S = 0.1  # a transaction that the cursor only passes over is not replayed


class Page(Vertical):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.listing = Listing(self.heading, self.lines)
        self.text = Static(markup=False)

    def compose(self) -> ComposeResult:
        yield self.listing
        with VerticalScroll(classes="below"):
            yield self.text

    def heading(self) -> str:
        raise NotImplementedError

    def lines(self, positions: range) -> list[Text]:
        raise NotImplementedError

    def count(self) -> int:
        raise NotImplementedError

    def show_current(self) -> None:
        raise NotImplementedError

    def catch_up(self) -> None:
        self.listing.show(self.count())
        self.show_current()

    def on_listing_moved(self) -> None:
        self.show_current()


class Transactions(Page):
    _shown: tuple[Transaction, bool] | None = None

    def heading(self) -> str:
        return lines.TRANSACTION_HEADING

    def lines(self, positions: range) -> list[Text]:
        return [lines.transaction(self.session.transactions[at]) for at in positions]

    def count(self) -> int:
        return len(self.session.transactions)

    def show_current(self) -> None:
        session = self.session
        each = session.transactions[self.listing.cursor] if self.listing.count else None
        if each and self._shown != (shown := (each, session.done.is_set())):
            self._shown = shown
            self.text.update(lines.transaction_details(each, session.names, ()))
            self.workers.cancel_node(self)
            if session.done.is_set() and not each.tasks:
                self._infer(each)

    @work
    async def _infer(self, each: Transaction) -> None:
        await asyncio.sleep(_LINGER_S)
        tasks = await asyncio.to_thread(self.session.inferred_tasks, each)
        self.text.update(lines.transaction_details(each, self.session.names, tasks))

    def troubled(self) -> Ints:
        return np.flatnonzero(self.session.transactions.index[:, 4])


class Findings(Page):
    def heading(self) -> str:
        return lines.FINDING_HEADING

    def lines(self, positions: range) -> list[Text]:
        return [lines.finding(self.session.findings[at]) for at in positions]

    def count(self) -> int:
        return len(self.session.findings)

    def show_current(self) -> None:
        if self.listing.count:
            self.text.update(
                lines.finding_details(self.session.findings[self.listing.cursor], self.session.names)
            )


class Packets(Page):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.selection = Selection(session)
        self.fields, self.hex = Fields(), Hex()
        self._shown: tuple[int | None, bool] | None = None
        self._wanted: int | None = None  # the cursor goes there once the selection has got that far

    def compose(self) -> ComposeResult:
        yield self.listing
        with Vertical(classes="below"):
            yield self.text
            with Horizontal():
                yield self.fields
                yield self.hex

    @property
    def order(self) -> int | None:
        """Of the record under the cursor."""
        return self.selection[self.listing.cursor] if self.listing.count else None

    def select(self, selection: Selection, order: int | None = None) -> None:
        self._wanted = next((each for each in (order, self.order, self._wanted) if each is not None), None)
        self.selection.cancelled.set()
        self.selection = selection
        self.listing.show(0)
        self.catch_up()

    def go_to(self, order: int) -> None:
        self._wanted = order
        self.catch_up()

    def catch_up(self) -> None:
        is_ready = self._wanted is not None and self.selection.has_examined(self._wanted)
        self.listing.when_empty = "No packet matches." if self.selection.done.is_set() else "Reading…"
        self.listing.show(self.count())
        if self._wanted is not None and is_ready and self.listing.count:
            self.listing.move_to(self.selection.position(self._wanted), centred=True)
            self._wanted = None
        self.show_current()

    def count(self) -> int:
        return len(self.selection)

    def heading(self) -> str:
        return lines.packet_heading(self.size.width, self._digits)

    @property
    def _digits(self) -> int:
        return max(len(str(self.session.archive.capture.packets)), 3)

    def lines(self, positions: range) -> list[Text]:
        found = []
        for piece in self.session.archive.take(np.array([self.selection[at] for at in positions])):
            for row, summary in enumerate(summaries(piece)):
                noted = [*self.session.findings_at(piece.indices.item(row)), piece.finding(row)]
                severity = max((each.rule.severity for each in noted if each), default=None)
                is_down, is_event = not piece.batch.sender[row], piece.batch.is_event.item(row)
                found.append(
                    lines.packet(summary, is_down, is_event, severity, self.size.width, self._digits)
                )
        return found

    def show_current(self) -> None:
        order = self.order
        findings = [] if order is None else self.session.findings_at(order)
        if findings or self.text.display:
            self.text.display = bool(findings)
            self.text.update(Text("\n").join(map(lines.finding_note, findings)))
        if self._shown != (shown := (order, self.session.done.is_set())):
            self._shown = shown
            record = None if order is None else self.session.archive.record(order)
            self.hex.data = record.data(0) if record else b""
            self.fields.show(details(record, 0) if record else ())
            self._mark_field()

    def on_tree_node_highlighted(self, _: Tree.NodeHighlighted[Detail]) -> None:
        self._mark_field()

    def _mark_field(self) -> None:
        node = self.fields.cursor_node
        leaf = node.data if node and node.data and not node.children else Detail("")
        self.hex.show(self.hex.data, range(leaf.offset, leaf.offset + leaf.size))
