"""A list of any length, a hex dump, a tree of fields and a filter bar."""

import re
from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.suggester import Suggester
from textual.widgets import Tree

from flyology_scapy.analysis.dissection import FIELDS, Detail
from flyshark.views.packet_text import as_letters
from flyshark.views.tui.lines import BLUE, GREY

_CURSOR, _IDLE_CURSOR = Style(bgcolor="#24487f"), Style(bgcolor="#2d3644")
_WIDEST_LINE = 400


class Lines(ScrollView, can_focus=True):
    def strip(self, text: Text, style: Style | None = None) -> Strip:
        base, left = self.rich_style + style, self.scroll_offset.x
        strip = Strip(text.render(self.app.console)).apply_style(
            base + Style.parse(str(text.style) or "none")
        )
        return strip.crop_extend(left, left + self.size.width, base)


class Listing(Lines):
    """Asks only for the lines that are on the screen. The heading stays at the top."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup", "turn(-1)"),
        Binding("pagedown", "turn(1)"),
        Binding("home,g", "to_end(0)"),
        Binding("end,G", "to_end(1)"),
        Binding("left", "pan(-20)"),
        Binding("right", "pan(20)"),
        Binding("enter", "choose"),
    ]

    class Moved(Message):
        pass

    class Chosen(Message):
        pass

    def __init__(self, heading: Callable[[], str], lines: Callable[[range], Sequence[Text]]) -> None:
        super().__init__()
        self._heading, self._lines = heading, lines
        self._page: dict[int, Text] = {}
        self.count = self.cursor = 0
        self.when_empty = ""

    @property
    def _rows(self) -> int:
        return max(self.size.height - 1, 1)

    def show(self, count: int) -> None:
        """The lines have changed."""
        self.count, self._page = count, {}
        self.cursor = min(self.cursor, max(count - 1, 0))
        self.virtual_size = Size(_WIDEST_LINE, count + 1)
        self.refresh()

    def move_to(self, position: int, centred: bool = False) -> None:
        self.cursor = position = max(min(position, self.count - 1), 0)
        top = self.scroll_offset.y
        if not top <= position < top + self._rows:
            nearest = min(position, max(top, position - self._rows + 1))
            self.scroll_to(
                y=position - self._rows // 2 if centred else nearest,
                animate=False,
                immediate=True,
                force=True,
            )
        self.refresh()
        self.post_message(self.Moved())

    def render_line(self, y: int) -> Strip:
        top = self.scroll_offset.y
        if not y:
            return self.strip(Text(self._heading()), Style(color=GREY, bgcolor="#1d2530", bold=True))
        if (position := top + y - 1) >= self.count:
            return self.strip(Text("" if position else f"  {self.when_empty}", GREY))
        if position not in self._page:
            positions = range(top, min(max(top + self._rows, position + 1), self.count))
            self._page = dict(zip(positions, self._lines(positions), strict=True))
        cursor = _CURSOR if self.has_focus else _IDLE_CURSOR
        return self.strip(self._page[position], cursor if position == self.cursor else None)

    def action_move(self, by: int) -> None:
        self.move_to(self.cursor + by)

    def action_turn(self, by: int) -> None:
        self.move_to(self.cursor + by * self._rows)

    def action_to_end(self, end: int) -> None:
        self.move_to(end * self.count)

    def action_pan(self, by: int) -> None:
        self.scroll_relative(x=by, animate=False, immediate=True)

    def action_choose(self) -> None:
        if self.count:
            self.post_message(self.Chosen())

    def on_click(self, event: events.Click) -> None:
        if event.y and (position := self.scroll_offset.y + event.y - 1) < self.count:
            self.move_to(position)
            if event.chain > 1:
                self.action_choose()

    def on_resize(self) -> None:
        self.show(self.count)
        self.call_after_refresh(lambda: self.move_to(self.cursor, centred=True))


class Hex(Lines):
    data, marked = b"", range(0)

    @property
    def _per_line(self) -> int:
        return 16 if self.size.width >= 6 + 4 * 16 + 1 else 8

    def show(self, data: bytes, marked: range) -> None:
        self.data, self.marked, per_line = data, marked, self._per_line
        self.virtual_size = Size(0, -(-len(data) // per_line))
        first, last = marked.start // per_line, max(marked.stop - 1, marked.start) // per_line
        region = Region(0, first, 1, min(last - first + 1, self.size.height))
        self.scroll_to_region(region, animate=False, immediate=True)
        self.refresh()

    def render_line(self, y: int) -> Strip:
        per_line = self._per_line
        at = (self.scroll_offset.y + y) * per_line
        if not (data := self.data[at : at + per_line]):
            return self.strip(Text())
        text = Text.assemble((f"{at:04x}", GREY), f"  {data.hex(' '):{per_line * 3}} {as_letters(data)}")
        first, end = max(self.marked.start - at, 0), min(self.marked.stop - at, len(data))
        if first < end:
            digits, letters = text.plain.index(" ") + 2, len(text) - len(data)
            text.stylize(f"reverse {BLUE}", digits + first * 3, digits + end * 3 - 1)
            text.stylize(f"reverse {BLUE}", letters + first, letters + end)
        return self.strip(text)

    def on_resize(self) -> None:
        self.show(self.data, self.marked)


class Fields(Tree[Detail]):
    """Stays on the same field from packet to packet."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("k", "cursor_up"), Binding("j", "cursor_down")]

    def __init__(self) -> None:
        super().__init__("")
        self.show_root, self.show_guides, self.guide_depth = False, False, 2
        self._open, self._field = [False, True], FIELDS["flyology.kind"]
        self._placed = -1  # where `show` left the cursor

    def show(self, branches: Sequence[Detail]) -> None:
        if self.root.children:
            self._open = [node.is_expanded for node in self.root.children]
        if self.cursor_line != self._placed:
            detail = self.cursor_node and self.cursor_node.data
            self._field = (detail and detail.children == () and detail.field) or self._field
        self.clear()
        line, self._placed = 0, 0
        for branch, is_open in zip(branches, self._open, strict=False):
            node = self.root.add(Text(branch.label, "bold"), branch, expand=is_open)
            self._placed, line = self._placed or line, line + 1
            for leaf in branch.children:
                node.add_leaf(Text(leaf.label, "" if leaf.size else GREY), leaf)
                if is_open:
                    self._placed, line = line if leaf.field is self._field else self._placed, line + 1
        self.move_cursor_to_line(self._placed) if branches else self.unselect()


class FieldSuggester(Suggester):
    async def get_suggestion(self, value: str) -> str | None:
        word = re.search(r"[\w.]{2,60}$", value[-61:])
        names = (name for name in FIELDS if word and name.startswith(word[0]))
        return next((value + name[len(word[0]) :] for name in names), None) if word else None
