"""The report, as Chromium shows it."""

import base64
import gzip
import re

import pytest

from benchmarks.inputs import write_tcp
from flyology_scapy import Capture, FlysharkError, check
from flyshark.views.report import write_report
from tests.analysis.story import CANARY, DRAIN, GREET, PROMOTE, SERVING, UPGRADED, Story, story
from tests.support import CAPTURES, RUNS, flyshark
from tests.views.browser import Browser
from tests.views.samples import HOSTILE_SHOWN, RAISING, STUCK, hostile, written

FIRST = ".transaction:first-of-type"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    def opened(capture, upgrade=None, **options):
        write_report(capture, output=tmp_path / "report.html", upgrade=upgrade)
        return browser.open(tmp_path / "report.html", **options)

    yield opened
    assert browser.seen("Runtime.exceptionThrown") == []


def middle(box):
    return box["top"] + box["height"] / 2


def dead_links(page):
    return [link for link in page.each("a[href]", "document.querySelector(e.hash) ? '' : e.href") if link]


def test_the_verdict_and_its_cause_come_first(show):
    page = show(STUCK)
    word, cause = flyshark("check", STUCK).stdout.splitlines()[:2]
    assert page.texts("h1, .verdict .cause") == [word.replace(":", "", 1), cause.strip()]
    assert page.boxes(".verdict")[0]["bottom"] < min(box["top"] for box in page.boxes("main h2"))
    assert page.texts("h3") == ["upgrade 2", "upgrade 3 (a rollback)", "upgrade 4", "upgrade 1"]


def test_arrows_run_between_the_right_lifelines(show):
    page = show(STUCK)
    lines = {
        side: page.boxes(f"{FIRST} .line.{side}")[0]["left"]
        for side in ("previous", "coordinator", "candidate")
    }
    for packet, text, left, right, points_left in [
        (15, "Hello #1", "coordinator", "candidate", False),
        (16, "Acknowledgment #1", "coordinator", "candidate", True),
        (27, "Drain_Message #6", "previous", "coordinator", True),
        (28, "Failure_Message #7", "previous", "coordinator", False),
    ]:
        (box,) = page.boxes(f"#p{packet} .body")
        assert page.texts(f"#p{packet} .text")[0].startswith(text)
        assert (box["left"], box["right"]) == pytest.approx((lines[left], lines[right]), abs=3)
        assert page.each(f"#p{packet} .body", "getComputedStyle(e, '::after').left == '0px'") == [points_left]


def test_phases_and_tasks_are_aligned_in_time(show):
    page = show(RAISING)
    timings = check(RAISING).transactions[1].timings
    track, total = page.boxes(f"{FIRST} .phases")[0], sum(seconds for _, seconds in timings)
    for (_, seconds), box in zip(timings, page.boxes(f"{FIRST} .phases i"), strict=True):
        assert box["width"] == pytest.approx(max(track["width"] * seconds / total, 2), abs=1)
    assert page.texts(f"{FIRST} .legend span") == [f"{p.name} {s * 1000:.1f} ms" for p, s in timings]
    assert page.texts(".chart .end.blamed") == ['raised PROGRAM_ERROR: "task failed"']

    def row(text):
        return page.boxes(f"{FIRST} .row")[[text in each for each in page.texts(f"{FIRST} .row")].index(True)]

    (life,) = page.boxes(".sequence > .life.Unhandled_Exception")
    assert life["top"] == pytest.approx(middle(row("worker-1 created")), abs=2)
    assert row("worker-1 raised")["top"] < life["bottom"] < row("worker-1 raised")["bottom"]
    canary = page.boxes(f"{FIRST} .stage.Canary")[0]
    assert (canary["top"], canary["bottom"]) == pytest.approx(
        (row("Start_Canary")["top"], row("Failure_Message")["top"]), abs=2
    )
    assert page.texts(".tag") == []


def test_tasks_of_a_real_capture_are_marked_inferred(show):
    page = show(CAPTURES / "real" / "previous_raises_while_draining.pcapng")
    assert page.each(".sequence > .life", "getComputedStyle(e).borderLeftStyle").count("dashed") > 6
    assert page.texts(".life:not(.inferred)") == []
    assert all(text.endswith("inferred") for text in page.texts(".row.task"))
    (raised,) = page.boxes(f"{FIRST} .row.task.previous.raised")
    assert page.boxes("#p27")[0]["top"] < raised["top"] < page.boxes("#p28")[0]["top"]


def test_no_tasks_are_inferred_where_the_replay_diverges(show, tmp_path):
    assert show(written(tmp_path / "in", story(UPGRADED))).texts(".life.inferred")
    assert show(written(tmp_path / "in", story(f"{SERVING}; Hello seq=9"))).texts(".life") == []


def test_a_click_shows_the_fields_and_their_bytes(show):
    page = show(STUCK)
    page.click("#p17")
    printed = flyshark("dissect", STUCK, "-2", "-V", "-Y", "frame.number == 17").stdout
    labels = page.texts("#fields summary, #fields button")
    assert sorted(labels) == sorted(" ".join(line.split()) for line in printed.splitlines() if line)
    data = list(Capture(STUCK).records())[16].data
    assert (
        "".join(line[6:29] for line in page.js("bytes.textContent").splitlines()).replace(" ", "")
        == data.hex()
    )
    (at,) = [at for at, label in enumerate(page.texts("#fields button"), 1) if "Digest" in label]
    page.click(f"#fields button:nth-of-type({at})")
    assert bytes.fromhex("".join(page.texts("#bytes mark")[::2])) == data[72:104]


def test_a_finding_links_to_its_packet_even_in_a_folded_transaction(show):
    page = show(STUCK)
    page.click("#findings tr:last-child a")
    assert page.texts("#which, #flags b") == ["packet 54", "drain.failed"]
    assert 0 < page.boxes("#p54")[0]["top"] < 900
    assert show(STUCK, fragment="#p28").texts("#which") == ["packet 28"]


def test_the_keyboard_reaches_everything(show):
    page = show(STUCK)
    for keys, packet in [
        (["Tab", "Tab", "Enter"], 28),
        (["r"], 27),
        (["ArrowUp", "k", "j"], 26),
        (["n", "n"], 38),
    ]:
        page.press(*keys)
        assert page.texts("#which") == [f"packet {packet}"]
    page.press("ArrowUp", "Enter", "ArrowDown", "ArrowDown")
    assert page.texts(":focus, #bytes mark")[:2] == ["Kind: Hello (1)", "01"]
    page.press("Escape", "Escape")
    assert page.js("[inspector.hidden, document.activeElement.id]") == [True, "p37"]


def test_hostile_text_stays_text_and_nothing_is_fetched(show, tmp_path):
    page = show(hostile(tmp_path))
    page.click(".go")
    page.click(".row.flagged")
    for selector in (
        ".verdict .cause",
        "#findings td",
        ".chart .name",
        ".row .text",
        "#what",
        "#fields button",
    ):
        assert any(HOSTILE_SHOWN in text for text in page.texts(selector)), selector
    assert r"<b>[red]\x1b[2J.pcapng" in page.texts(".source")[0]
    assert page.js("[document.images.length, document.scripts.length]") == [0, 2]
    assert not re.search("[\x1b\x07\x9b\u202e]", (tmp_path / "report.html").read_text())
    fetched = [each["request"]["url"] for each in page.seen("Network.requestWillBeSent")]
    assert [url for url in fetched if not url.startswith("data:")] == [(tmp_path / "report.html").as_uri()]
    assert page.seen("Log.entryAdded") == []


def test_the_policy_blocks_what_might_be_injected(show, tmp_path):
    page = show(STUCK)
    (tmp_path / "other.js").write_text("window.ran = true")
    page.js("""for (const made of [{text: "window.ran = true"}, {src: "other.js"}])
        document.body.append(Object.assign(document.createElement("script"), made))""")
    while len(page.seen("Log.entryAdded")) < 2:
        page.receive()
    assert all("Content Security Policy" in each["entry"]["text"] for each in page.seen("Log.entryAdded"))
    assert page.js("window.ran") is None


def test_light_dark_narrow_and_print(show):
    def is_dark(page):
        return int(re.findall(r"\d+", page.js("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    assert not is_dark(show(RAISING))
    page = show(RAISING, scheme="dark", width=360, height=700)
    assert is_dark(page)
    page.click("#theme")
    assert not is_dark(page)
    page.click(".go")
    assert page.js("document.documentElement.scrollWidth") <= 360
    assert page.boxes("[aria-current]")[0]["bottom"] < page.boxes("#inspector")[0]["top"]
    page = show(RAISING, fragment="#p40", scheme="dark", media="print")
    assert (is_dark(page), page.boxes("#inspector")[0]["height"]) == (False, 0)
    assert base64.b64decode(page.call("Page.printToPDF")["data"]).startswith(b"%PDF")


def test_thousands_of_transactions_are_summarised_with_each_kind_of_trouble_first(
    show, long_capture, tmp_path
):
    page = show(long_capture)
    assert page.texts("h3")[:3] == ["upgrade 500", "upgrade 2400", "upgrade 502"]
    assert page.texts("#summary .legend span") == ["2,199 Completed", "301 Failed"]
    assert page.texts("#summary td.count")[:2] == ["300", "1"]
    assert (tmp_path / "report.html").stat().st_size < 1_000_000
    assert dead_links(page) == []
    page.click("#more summary")
    page.click("#more tr:last-child a")
    assert "no room on disk" in page.texts("#what")[0]
    page = show(long_capture, upgrade=2222)
    assert page.texts("h3, .head") == [
        "upgrade 2222",
        "image 2221previous",
        "coordinator17",
        "image 2222candidate",
    ]
    assert page.texts(".row.arrow.previous .text") == ["Drain_Message #6", "Drained_Message #7"]
    assert page.texts(".life.inferred")


def test_a_huge_transaction_is_cut_around_its_trouble(show, tmp_path):
    teller = Story()
    teller.tell(f"spawn 1; {CANARY}")
    teller.tell("; ".join(f"task t{n}" for n in range(900)) + "; task t450 raises=boom; Failure no")
    teller.tell("; ".join(f"task t{n} cause=Normal_Completion" for n in range(400)))
    page = show(written(tmp_path / "in", teller.records))
    left_out = [int(text.split()[0]) for text in page.texts(".gap")]
    assert len(left_out) == 2
    assert sum(left_out) + len(page.texts(".row.packet")) == len(teller.records)
    assert page.texts(".chart .end.blamed") == ['raised PROGRAM_ERROR: "boom"']
    assert page.texts(".remark")[0].startswith("892 more tasks")


def test_no_clock_gives_no_times(show, tmp_path):
    page = show(written(tmp_path / "in", [each._replace(time_ns=0) for each in story(UPGRADED)]))
    assert not re.search(r"\d m?s\b|1970", page.js("document.querySelector('main').textContent"))
    assert "packet order" in page.texts(".axis")[0]


def test_a_peer_that_skips_a_step_and_is_then_replaced(show, tmp_path):
    told = f"{SERVING}; crash; close; spawn 2; {GREET}; Capability_Ready; Adopted; Prepared; Start lost=1"
    told += f"; Ready; Promote; Ack; spawn 3; {PROMOTE}; on 2; {DRAIN}"
    page = show(written(tmp_path / "in", story(told)))
    assert (sorted(page.texts("h3")), dead_links(page)) == (["upgrade 1", "upgrade 2", "upgrade 3"], [])


def test_reads_and_failed_sends_are_notes(show, tmp_path):
    told = f"spawn 1; {GREET}; Capability_Ready; read; unsent; unsent Drain_Message; read End_Of_File; close"
    notes = " | ".join(show(written(tmp_path / "in", story(told))).texts(".row.note"))
    for text in (
        "all that the agent sent",
        "of the listener failed",
        "of Drain_Message failed",
        "end of file",
    ):
        assert text in notes


def test_tcp(show, tmp_path):
    write_tcp(tmp_path / "in", 26)
    page = show(tmp_path / "in")
    numbers = flyshark("dissect", tmp_path / "in", "-Tfields", "-eframe.number", "-Yflyology").stdout.split()
    assert sorted(set(page.texts(".arrow .number")), key=int) == numbers


@pytest.mark.parametrize("path", sorted(CAPTURES.glob("malformed/*.pcapng"))[::2], ids=lambda path: path.stem)
def test_every_finding_has_its_packet(path, tmp_path):
    write_report(path, output=tmp_path / "out")
    html = (tmp_path / "out").read_text()
    ids = re.findall(r' id="(p\d+)"', html)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'href="#(\w+)"', html)) == set(ids)
    for finding in check(path).findings:
        row = re.search(rf'id="p{finding.place.order + 1}".*?</a>', html, re.S)[0]
        assert f"<b>{finding.rule.id}</b>" in row


def test_the_command_reads_a_pipe_and_exits_as_check_does(tmp_path):
    log = (RUNS / "prepare_raises.strace.gz").read_bytes()
    result = flyshark("report", "-", "-o", "-", input=log, text=False)
    assert (result.returncode, result.stdout[:15]) == (1, b"<!DOCTYPE html>")
    assert b"slow preparation failed" in result.stdout
    (tmp_path / "log").write_bytes(gzip.decompress((RUNS / "upgrade_promote.strace.gz").read_bytes()))
    result = flyshark("report", "log", "-o", "out.html", cwd=tmp_path)
    assert (result.returncode, result.stdout[:3], result.stderr) == (0, "OK:", "wrote out.html\n")


def test_a_damaged_file_is_reported_up_to_the_damage(browser, tmp_path):
    (tmp_path / "cut").write_bytes(
        written(tmp_path / "in", story(f"{SERVING}; spawn 2; {GREET}")).read_bytes()[:-9]
    )
    result = flyshark("report", "cut", "-o", "out.html", cwd=tmp_path)
    assert result.returncode == 2
    problem = result.stderr.splitlines()[-1].removeprefix("flyshark: ")
    assert browser.open(tmp_path / "out.html").texts(".damage")[0].endswith(problem)


def test_a_failure_damages_no_file(tmp_path):
    capture, earlier = written(tmp_path / "in", story(SERVING)), tmp_path / "out.html"
    earlier.write_text("earlier")
    with pytest.raises(FlysharkError, match="no transaction has upgrade id 9"):
        write_report(capture, output=earlier, upgrade=9)
    with pytest.raises(FlysharkError, match="also an input"):
        write_report(capture, output=capture)
    assert (earlier.read_text(), len(list(tmp_path.iterdir())), check(capture).ok) == ("earlier", 2, True)
