"""The application: its keys, and the lines around the pages."""

import asyncio
import sys
from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray
from rich.cells import cell_len
from rich.style import Style
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.screen import ModalScreen
from textual.theme import Theme
from textual.widgets import Input, Static

from flyology_scapy.analysis.check.results import Transaction
from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath
from flyology_scapy.text import counted, printable
from flyshark.views import wording
from flyshark.views.tui import lines
from flyshark.views.tui.pages import Findings, Packets, Page, Transactions
from flyshark.views.tui.session import Selection, Session
from flyshark.views.tui.widgets import FieldSuggester, Listing

if TYPE_CHECKING:
    from flyology_scapy.analysis.filters import DisplayFilter

_LOOK_IN_S = 0.2
_FIRST_RECORDS_S = 0.25
_SWITCH_INTERVAL_S = 0.0005  # the UI waits this long for a busy thread, at each of its many system calls
_THEME = Theme(
    "flyshark",
    primary=lines.BLUE,
    error=lines.RED,
    success=lines.GREEN,
    foreground="#e3e8ef",
    background="#0f1319",
    surface="#181e27",
    panel="#242d3a",
)
_HINTS = {
    Packets: ("/ filter", "f follow", "n finding", "r reply", "t transaction"),
    Transactions: ("Enter follow", "n next troubled", "Esc packets"),
    Findings: ("Enter go to its packet", "Esc packets"),
}


def view(*paths: StrPath) -> None:
    """Browse captures in the terminal. Raises FlysharkError for an input with no traffic, or with damage."""
    session, interval = Session(*paths), sys.getswitchinterval()
    app = Viewer(session)
    try:
        session.begun.wait(_FIRST_RECORDS_S)
        if len(session.archive) or not session.error:
            sys.setswitchinterval(_SWITCH_INTERVAL_S)
            app.run()
        error = session.error
    finally:
        sys.setswitchinterval(interval)
        session.close()
    if error or app.return_code:
        raise error or FlysharkError("the terminal UI failed")


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss")]

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(lines.help_text())


class Viewer(App[None]):
    TITLE = "flyshark view"
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "Packets Listing"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (136, "wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q,ctrl+c", "quit"),
        Binding("question_mark,f1", "help"),
        # With priority, so that keys typed ahead already find the focus where these leave it.
        Binding("slash", "filter", priority=True),
        Binding("enter", "apply", priority=True),
        Binding("escape", "widen"),
        Binding("f", "follow"),
        Binding("n", "next(1)"),
        Binding("N", "next(-1)"),
        Binding("r", "partner"),
        Binding("t", "transaction"),
        *(Binding(str(number + 1), f"page({number})") for number in range(3)),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.register_theme(_THEME)
        self.theme, self.animation_level = _THEME.name, "none"
        self.session = session
        self.packets, self.transactions, self.findings = (
            Packets(session),
            Transactions(session),
            Findings(session),
        )
        self.pages: tuple[Page, ...] = (self.packets, self.transactions, self.findings)
        self.page: Page = self.packets
        self.input = Input(
            placeholder="Press / to filter, as in Wireshark",
            id="filter",
            suggester=FieldSuggester(case_sensitive=True),
            select_on_focus=False,
        )
        self.labels = {name: Static(id=name) for name in ("verdict", "tabs", "status", "problem", "keys")}
        self._refused = ""  # the filter that the problem is about
        self._has_remark = False
        self._seen: tuple[object, ...] = ()

    def compose(self) -> ComposeResult:
        yield self.labels["verdict"]
        yield Horizontal(self.labels["tabs"], self.labels["status"], id="bar")
        yield from (self.input, self.labels["problem"], self.packets, self.labels["keys"])

    def on_mount(self) -> None:
        self.look_in()
        self.call_after_refresh(self._after_first_screen)

    async def _after_first_screen(self) -> None:
        self.transactions.display = self.findings.display = False
        await self.mount(self.transactions, self.findings, after=self.packets)
        self.session.proceed.set()
        self.set_interval(_LOOK_IN_S, self.look_in)

    def look_in(self) -> None:
        """Show what the threads have done since the last time."""
        session, selection = self.session, self.packets.selection
        flags = (session.done.is_set(), selection.done.is_set())
        if self._seen == (seen := (selection, selection.examined, len(session.archive), *flags)):
            return
        self._seen = seen
        if selection.error:
            raise selection.error
        if session.error and not (isinstance(session.error, FlysharkError) and len(session.archive)):
            self.exit()
        self.labels["verdict"].update(lines.verdict(session))
        self.page.catch_up()
        self._show_state(None)

    def _show_state(self, remark: str | None = "") -> None:
        """A remark stands in place of the hints until the next key. None leaves it there."""
        selection, tabs = self.packets.selection, Text()
        for number, page in enumerate(self.pages):
            style = Style.parse(f"bold reverse {lines.BLUE}" if page is self.page else "none")
            count = "" if page is self.packets else f" ({page.count():,})"
            click = Style(meta={"@click": f"app.page({number})"} if page is not self.page else None)
            tabs.append(f" {number + 1} {type(page).__name__}{count} ", style + click)
        self.labels["tabs"].update(tabs)
        status = counted(len(self.session.archive), "record")
        if not selection.is_everything:
            status = (
                f"{len(selection):,} of {len(self.session.archive):,}{'…' * (not selection.done.is_set())}"
            )
        if selection.followed:
            status = f"{wording.title(selection.followed)}: {status}"
        self.labels["status"].update(Text(status), layout=False)
        if remark is not None:
            self._has_remark = bool(remark)
        elif self._has_remark:
            return
        hints = lines.hints(*_HINTS[type(self.page)], "? help", "q quit")
        self.labels["keys"].update(Text(remark, lines.AMBER) if remark else hints, layout=False)

    def _missing(self, what: str) -> None:
        self._show_state(
            f"No {what}" + ("." if self.session.done.is_set() else " in what has been read so far.")
        )

    def on_key(self) -> None:
        if self._has_remark:
            self._show_state()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        is_typing = self.focused is self.input
        return {"filter": not is_typing and len(self.screen_stack) == 1, "apply": is_typing}.get(action, True)

    def action_help(self) -> None:
        self.push_screen(Help())

    def action_page(self, number: int) -> None:
        self.page = self.pages[number]
        for page in self.pages:
            page.display = page is self.page
        self.input.display = self.page is self.packets
        self.labels["problem"].display = False
        self.page.catch_up()
        self.set_focus(self.page.listing)
        self._show_state()

    def action_widen(self) -> None:
        selection = self.packets.selection
        if self.page is self.packets and self.focused is not self.input:
            self._select(None, None)
        else:
            self.input.value = selection.filter.text if selection.filter else ""
            self.action_page(0)

    def action_filter(self) -> None:
        self.action_page(0)
        self.set_focus(self.input)

    def on_input_changed(self) -> None:
        if self.input.value != self._refused:
            self.labels["problem"].display = False
        is_valid = self._compiled(complain=False) is not None
        self.input.set_classes("" if not self.input.value.strip() else "valid" if is_valid else "invalid")

    async def action_apply(self) -> None:
        typed = asyncio.Event()
        self.input.call_later(typed.set)
        await typed.wait()
        if compiled := self._compiled(complain=True):
            self._select(compiled if compiled.text.strip() else None, self.packets.selection.followed)

    def _compiled(self, complain: bool) -> "DisplayFilter | None":
        from flyology_scapy.analysis.filters import DisplayFilter, FilterError

        problem = self.labels["problem"]
        try:
            return DisplayFilter(self.input.value)
        except FilterError as error:
            if complain:
                self.input.cursor_position = error.column - 1
                indent = max(cell_len(self.input.value[: error.column - 1]) - self.input.scroll_offset.x, 0)
                cause = printable(error.cause)
                fits = indent + 2 + cell_len(cause) <= self.size.width - 2
                problem.update(Text(f"{' ' * indent}^{' ' if fits else chr(10)}{cause}"))
                problem.display, self._refused = True, self.input.value
            return None

    def _select(
        self, display_filter: "DisplayFilter | None", followed: Transaction | None, order: int | None = None
    ) -> None:
        self.input.value = display_filter.text if display_filter else ""
        self.packets.select(Selection(self.session, display_filter, followed), order)
        self.action_page(0)
        self.set_timer(_LOOK_IN_S / 8, self.look_in)  # a short capture is filtered by then

    def _go_to(self, order: int) -> None:
        if self.packets.selection.has(order):
            self.action_page(0)
            self.packets.go_to(order)
        else:
            self._select(None, None, order)
            self._show_state("That packet was hidden, so every packet is shown again.")

    def _current_transaction(self) -> Transaction | None:
        order, cursor = self.packets.order, self.page.listing.cursor
        if self.page.listing.count and self.page is self.transactions:
            return self.session.transactions[cursor]
        if self.page.listing.count and self.page is self.findings:
            order = self.session.findings[cursor].place.order
        if (found := None if order is None else self.session.transaction_at(order)) is None:
            self._missing("transaction has this packet")
        return found

    def action_follow(self) -> None:
        selection = self.packets.selection
        if self.page is self.packets and selection.followed:
            self._select(selection.filter, None)
        elif each := self._current_transaction():
            self._select(None, each, None if self.page is self.packets else each.decided.order)

    def action_transaction(self) -> None:
        if each := self._current_transaction():
            self.action_page(1)
            self.transactions.listing.move_to(
                self.session.transactions.position(each.start.order), centred=True
            )

    def on_listing_chosen(self) -> None:
        if self.page is self.findings:
            self._go_to(self.session.findings[self.findings.listing.cursor].place.order)
        elif self.page is self.transactions:
            self.action_follow()
        else:
            self.packets.fields.focus()

    def action_next(self, by: int) -> None:
        listing: Listing = self.page.listing
        if self.page is self.findings:
            listing.action_move(by)
        elif self.page is self.transactions:
            if (position := _next(self.transactions.troubled(), listing.cursor, by)) is None:
                return self._missing("transaction is troubled")
            listing.move_to(position, centred=True)
        elif (order := _next(self.session.findings.index[:, 0], self.packets.order or 0, by)) is None:
            self._missing("findings")
        else:
            self._go_to(order)
        return None

    def action_partner(self) -> None:
        if self.page is self.packets and (order := self.packets.order) is not None:
            if (partner := self.session.archive.record(order).partner(0)) is None:
                self._missing("request or reply is paired with this packet")
            else:
                self._go_to(partner)


def _next(places: NDArray[np.integer], here: int, by: int) -> int | None:
    """It wraps around."""
    at = bisect_right(places, here) if by > 0 else bisect_left(places, here) - 1
    return int(places[at % len(places)]) if len(places) else None
