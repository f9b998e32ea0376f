"""The terminal UI, through Textual's pilot and on a pseudo-terminal."""

import asyncio
import os
import pty
import select
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from flyology_scapy import Capture
from flyshark.views.tui.app import Viewer
from flyshark.views.tui.session import Session
from tests.support import CAPTURES, FLYSHARK, flyshark
from tests.views.samples import HOSTILE_SHOWN, RAISING, STUCK, hostile

PATIENCE_S = 60


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def packet(self):
        order = self.app.packets.order
        return None if order is None else order + 1

    @property
    def marked(self):
        pane = self.app.packets.hex
        lines = (pane.render_line(y) for y in range(pane.size.height))
        return [part.text for line in lines for part in line if part.style.reverse][::2]

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, self.screen
            await asyncio.sleep(0.02)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.screen for text in texts))

    async def press(self, *keys, reaching=None):
        await self.pilot.press(*keys)
        if reaching:
            await self.until(lambda: self.packet == reaching)
            await self.sees(f"Frame {reaching}:" if self.app.size.height > 60 else f" {reaching} ")

    async def filter(self, text):
        await self.press("slash")
        self.app.input.value = text
        await self.press("enter")


def use(path, script, size=(80, 24)):
    async def run():
        session = Session(path)
        try:
            async with Viewer(session).run_test(size=size) as pilot:
                await script(User(pilot))
        finally:
            session.close()

    asyncio.run(run())


def test_at_80_by_24_a_finding_shows_with_its_fields_and_bytes():
    async def script(user):
        await user.sees(
            "FAILED upgrade 2 ended Rollback_Required in Draining_Previous, at packet 28", "q quit"
        )
        await user.press("n", reaching=28)
        await user.sees("F  28", "upgrade.rollback_required", "Kind: Failure_Message (17)", "46 4c 59 55")
        assert user.marked == ["11"]
        await user.press("tab", "down", "down")
        await user.until(lambda: user.marked == ["00 00 00 00 00 00 00 11"])
        await user.press("r", reaching=27)
        await user.sees("Coordinator: 17")
        assert user.marked == ["00 00 00 00 00 00 00 11"]
        for key, packet in [("r", 28), ("n", 38), ("n", 54), ("n", 28), ("N", 54)]:
            await user.press(key, reaching=packet)
        await user.press("question_mark")
        await user.sees("follow this packet's transaction", "closes this")
        await user.press("slash", "q")
        await user.sees("Transactions (4)", "q quit")

    use(STUCK, script)


def test_a_filter_selects_what_dissect_does_and_a_mistake_is_shown_in_place():
    text = "flyology.kind in {Drain_Message, Failure_Message} && !(flyology.upgrade == 4)"
    expected = flyshark("dissect", STUCK, "-Y", text, "-Tfields", "-eframe.number").stdout.split()

    async def script(user):
        await user.sees("FAILED")
        await user.filter("flyology && flyology.knd == 3")
        await user.sees("did you mean flyology.kind?")
        typed, problem = (line for line in user.screen.splitlines() if "flyology.knd" in line)
        assert problem.index("^") == typed.index("flyology.knd")
        await user.press("escape")
        await user.filter(text)
        await user.sees(f"{len(expected)} of 57")
        assert [str(order + 1) for order in user.app.packets.selection] == expected
        assert "did you mean" not in user.screen
        await user.press("n", "n", reaching=38)
        await user.sees("That packet was hidden", "57 records")
        await user.filter("flyology.upgrade == 9")
        await user.sees("No packet matches")
        await user.press("r", "f", "t", "down", "escape", reaching=38)

    use(STUCK, script)


def test_following_a_transaction_takes_in_the_previous_images_drain():
    async def script(user):
        await user.sees("FAILED")
        await user.press("n", "f")
        await user.sees("upgrade 2: 22 of 57", "F  28")
        assert [order + 1 for order in user.app.packets.selection] == list(range(14, 36))
        await user.press("t")
        await user.sees("Draining_Previous   404.0 ms")
        await user.press("tab", "end")
        await user.sees("(inferred)")
        await user.press("n", "2", "enter", reaching=38)
        await user.sees("upgrade 3 (a rollback): 4 of 57")
        await user.press("3", "end", "enter", reaching=54)
        await user.pilot.click("#tabs", offset=(14, 0))
        await user.sees("Authority")

    use(STUCK, script)


def test_a_transaction_lists_its_tasks():
    async def script(user):
        await user.sees("FAILED")
        await user.press("2", "n")
        await user.sees(
            '  worker-1 of image 2 raised PROGRAM_ERROR: "task failed"', "server of image 1 completed"
        )
        assert "inferred" not in user.screen

    use(RAISING, script, (120, 40))


def test_recorded_tasks_are_never_called_inferred():
    session = Session(
        CAPTURES / "simulated" / "active-image-dies.pcapng", CAPTURES / "simulated" / "prepare-raises.pcapng"
    )
    session.proceed.set()
    assert session.done.wait(PATIENCE_S)
    assert [session.inferred_tasks(each) for each in session.transactions] == [[]] * 4
    session.close()


def test_hostile_text_stays_text(tmp_path):
    async def script(user):
        await user.sees("FAILED")
        for keys, times in [(["n", "up"], 5), (["t"], 5), (["3"], 3)]:
            await user.press(*keys)
            await user.until(lambda times=times: user.screen.count(HOSTILE_SHOWN) >= times)
            assert not set("\x1b\x07\x9b\u202e") & set(user.screen)
        await user.filter("[red]\x1b[2J")
        await user.sees("slices are not supported")

    use(hostile(tmp_path), script, (400, 50))


def test_it_is_usable_while_a_pipe_is_still_being_read(long_capture, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    feed = "import sys; d = open(sys.argv[1], 'rb').read(); p = open(sys.argv[2], 'wb', 0); "
    feed += "p.write(d[:60000]); input(); p.write(d[60000:])"
    failures = [r.number for r in Capture(long_capture).records() if not r.is_event and r.data[6] == 17]

    async def script(user):
        await user.sees("Reading", "Hello")
        await user.press("down", "down", reaching=3)
        await user.press("n")
        await user.sees("No findings in what has been read so far")
        await user.filter("flyology.failure")
        await user.sees("0 of ", "…")
        feeder.stdin.write(b"\n")
        await user.sees("FAILED upgrade 500 ", "301 of ", "Transactions (2,500)")
        await user.until(user.app.packets.selection.done.is_set)
        assert [order + 1 for order in user.app.packets.selection] == failures
        await user.sees("no room on disk 500")
        await user.press("escape", "N", "N", reaching=failures[-2])

    command = [sys.executable, "-c", feed, long_capture, tmp_path / "pipe"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as feeder:
        try:
            use(tmp_path / "pipe", script, (140, 30))
        finally:
            feeder.kill()


@contextmanager
def terminal(*arguments, stdin=None):
    ours, theirs = pty.openpty()
    # The first terminal that a new session opens becomes its /dev/tty.
    command = [
        "sh",
        "-c",
        'exec "$@" >"$0" 2<>"$0"',
        os.ttyname(theirs),
        *FLYSHARK,
        "view",
        *map(str, arguments),
    ]
    process = subprocess.Popen(command, stdin=stdin or theirs, start_new_session=True)

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], PATIENCE_S)[0], seen[-500:]
            seen += os.read(ours, 65536)
        return seen

    try:
        yield process, read_until, lambda keys: os.write(ours, keys)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_on_a_terminal_with_the_capture_on_stdin_and_keys_typed_ahead():
    with (
        subprocess.Popen(["cat", STUCK], stdout=subprocess.PIPE) as cat,
        terminal("-", stdin=cat.stdout) as opened,
    ):
        process, read_until, type_keys = opened
        read_until(b"FAILED")
        type_keys(b"/flyology.sequence == 7\r")
        read_until(b"3 of 57")
        type_keys(b"q")
        read_until(b"\x1b[?1049l")
        assert process.wait(PATIENCE_S) == 0


def test_a_damaged_file_is_shown_and_then_named(tmp_path):
    (tmp_path / "cut").write_bytes(STUCK.read_bytes()[:-9])
    with terminal(tmp_path / "cut") as (process, read_until, type_keys):
        read_until(b"Read only in part")
        type_keys(b"q")
        read_until(b"flyshark: ")
        assert process.wait(PATIENCE_S) == 2


def test_an_unreadable_file_gives_one_line():
    with terminal(CAPTURES / "README.md") as (process, read_until, _):
        assert b"\x1b" not in read_until(b"nor an strace log")
        assert process.wait(PATIENCE_S) == 2


@pytest.mark.parametrize("file", [STUCK, "-"])
def test_without_a_terminal_it_gives_one_line(file):
    result = flyshark("view", file, stdin=subprocess.DEVNULL)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert "needs a terminal" in result.stderr


def test_what_the_terminals_encoding_lacks_takes_one_column(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    with terminal(STUCK) as (_, read_until, type_keys):
        screen = read_until(b"FAILED")
        type_keys(b"q")
        screen += read_until(b"\x1b[?1049l")
    assert b"?" * 10 in screen and b"\\u25" not in screen
