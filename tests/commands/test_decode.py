import json
import os
import subprocess
import sys

import pytest

from flyology_scapy.analysis.classify import classify
from flyology_scapy.analysis.hex_input import MAXIMUM_LINE_CHARACTERS, is_one_split_frame, parse_hex
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.frame import Authority, Frame, encode
from flyology_scapy.protocol.payloads import Provision, encode_payload
from flyology_scapy.protocol.wire import Kind
from tests.support import flyshark, recording


def frame(kind, payload=b""):
    return encode(Frame(kind, Authority(17, 5, 9), 1, payload))


def patched(data, offset, value):
    return data[:offset] + value + data[offset + len(value) :]


HELLO = frame(Kind.Hello)
PROVISION = frame(Kind.Provision, encode_payload(Provision()))
HELLO_LINE = "Decoded: Hello authority=17/5/9 sequence=1 length=0\n"


def as_printed(vector):
    expected = {"status": vector["decode"], "header_status": vector["inspect_header"]}
    if vector["decode"] == "Decoded":
        expected |= {
            key: str(vector[key]) for key in ("kind", "coordinator", "upgrade", "candidate", "sequence")
        }
        expected["length"] = vector["length"]
    if "payload" in vector:
        expected["payload"] = {key: str(value) for key, value in vector["payload"].items()}
    if vector.get("kind") == "Failure_Message":
        text = bytes.fromhex(vector["hex"])[48:]
        expected |= {"text": text.decode("utf-8", "backslashreplace"), "text_hex": text.hex()}
    return expected


@pytest.mark.parametrize("through", ["stdin", "arguments"])
def test_every_vector_gets_the_real_decoders_answer(through):
    vectors = recording("vectors.jsonl")
    lines = [vector["hex"] for vector in vectors]
    if through == "stdin":
        done = flyshark("decode", "--json", input="\n".join(lines) + "\n")
    else:
        done = flyshark("decode", "--json", *lines)
    assert (done.returncode, done.stderr) == (1, "")
    assert [json.loads(line) for line in done.stdout.splitlines()] == list(map(as_printed, vectors))


def test_the_text_of_every_invalid_vector_names_a_place():
    vectors = recording("vectors.jsonl")
    lines = flyshark("decode", input="".join(vector["hex"] + "\n" for vector in vectors)).stdout.splitlines()
    for vector, line in zip(vectors, lines, strict=True):
        valid = vector.get("payload", {}).get("result", vector["decode"]) == "Decoded"
        assert line.startswith(vector["decode"] + ": ")
        assert line.isprintable()
        assert (" at offset " in line and ", expected " in line) != valid


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"", "header at offset 0: found 0 bytes, expected 48"),
        (patched(HELLO, 0, b"GET "), "magic at offset 0: found 0x47455420, expected 0x464c5955 (FLYU)"),
        (patched(HELLO, 5, b"\2\0"), "version at offset 4: found 2, expected 1"),
        (patched(HELLO, 6, b"\x14"), "kind at offset 6: found 20, expected 1 to 19"),
        (patched(HELLO, 23, b"\0"), "upgrade at offset 16: found 0, expected nonzero"),
        (patched(HELLO, 47, b"\1"), "reserved_tail at offset 42: found 0x000000000001, expected zero"),
        (patched(HELLO, 40, b"\x08\x01"), "length at offset 40: found 2049, expected 0 to 2048"),
        (HELLO + b"x", "payload at offset 48: found 1 byte, expected 0, as length at offset 40 says"),
        (frame(Kind.Ready_Message), "payload at offset 48: found 0 bytes, expected 40 for a proof"),
        (patched(PROVISION, 104, b"\5"), "role at offset 104: found 5, expected 1 to 4"),
    ],
)
def test_a_fault_names_the_field_the_offset_and_what_was_expected(data, fault):
    assert str(classify(data).fault()) == fault


def test_the_exit_status_covers_payloads():
    assert flyshark("decode", HELLO.hex(), PROVISION.hex()).returncode == 0
    assert flyshark("decode", HELLO.hex(), frame(Kind.Provision).hex()).returncode == 1


@pytest.mark.parametrize(
    "pasted",
    [
        HELLO.hex().upper(),
        HELLO.hex(":"),
        HELLO.hex(" ", 4).replace(" ", "\t\u00a0"),
        "0X" + HELLO.hex(),
        ", ".join(f"0x{byte:02X}" for byte in HELLO) + ",",
        ",".join(map(hex, HELLO)),
        "{" + ", ".join(map(hex, HELLO)) + "};",
        str(list(map(hex, HELLO))),
        "b'" + "".join(f"\\x{byte:02x}" for byte in HELLO) + "'",
        f'\ufeff"{HELLO.hex()}"\r\n',
        f"\u201c{HELLO.hex()}\u201d",
    ],
)
def test_pasted_hex_is_read(pasted):
    assert parse_hex(pasted) == HELLO


@pytest.mark.parametrize(
    ("pasted", "message"),
    [
        ("46 4g", "column 5: 'g' is not a hex digit"),
        ("0x46, zz", "column 7: 'z' is not a hex digit"),
        ("464", "column 3: odd number"),
        ("4 6", "column 1: odd number"),
        ("46\x1b[2J", r"column 3: '\\x1b' is not"),
        ("\uff14\uff16", "column 1: .* is not a hex digit"),
    ],
)
def test_other_text_is_refused_by_column(pasted, message):
    with pytest.raises(FlysharkError, match=message):
        parse_hex(pasted)


def test_a_file_from_windows_with_an_empty_line_and_no_last_newline():
    done = flyshark("decode", input=f"\ufeff{HELLO.hex()}\r\n\r\n{HELLO.hex()}".encode(), text=False)
    empty = "Need_More_Data: header at offset 0: found 0 bytes, expected 48\n"
    assert done.stdout.decode() == HELLO_LINE + empty + HELLO_LINE


def test_results_before_a_bad_line_are_kept():
    done = flyshark("decode", input=f"{HELLO.hex()}\n" * 2000 + f"46 xy\n{HELLO.hex()}\n")
    assert (done.returncode, done.stdout) == (2, HELLO_LINE * 2000)
    assert done.stderr == "flyshark: stdin, line 2001, column 4: 'x' is not a hex digit\n"


def test_results_before_a_bad_argument_are_kept():
    done = flyshark("decode", HELLO.hex(), "4")
    assert (done.returncode, done.stdout) == (2, HELLO_LINE)
    assert done.stderr.startswith("flyshark: argument 2, column 1: odd number")


def test_an_endless_line_is_refused():
    done = flyshark("decode", input="0" * (MAXIMUM_LINE_CHARACTERS + 2))
    assert (done.returncode, done.stdout) == (2, "")
    assert "line 1: longer than" in done.stderr


def test_a_frame_that_the_shell_has_split_is_one_frame():
    done = flyshark("decode", *HELLO.hex(" ").split())
    assert (done.returncode, done.stdout) == (0, HELLO_LINE)
    assert "48 short arguments as one frame" in done.stderr


def test_short_frames_are_not_taken_for_a_split_one():
    assert not is_one_split_frame([HELLO[:size] for size in range(1, 17)])
    assert not is_one_split_frame([b"\0", b"\xff"])
    assert is_one_split_frame([b"F", b"L", b"Y", b"U"])


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_failure_text_is_safe_on_any_terminal(options):
    text = "\x1b[2J\x9b\x7f\n café".encode() + b"\xff"
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = flyshark("decode", *options, frame(Kind.Failure_Message, text).hex(), env=ascii_only)
    assert done.returncode == 0
    assert done.stdout.removesuffix("\n").isprintable()
    if options:
        assert json.loads(done.stdout)["text"] == "\x1b[2J\x9b\x7f\n café\\xff"


def test_the_command_imports_nothing_heavy():
    code = "import sys, flyshark.commands.decode; print({'scapy', 'numpy', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "row",
    [
        "0000  46 4c 59 55 00 01 01 00 00 00 00 00 00 00 00 11   FLYU............",
        "00000000: 464c 5955 0001 0100 0000 0000 0000 0011",
        "00000000  46 4c 59 55 00 01 01 00  00 00 00 00 00 00 00 11  |FLYU............|",
        "0000000 4c46 5559 0100 0001 0000 0000 0000 1100",
        "\t0x0000:  464c 5955 0001 0100 0000 0000 0000 0011  FLYU............",
    ],
)
def test_a_hex_dump_is_named_and_its_offsets_are_not_read_as_bytes(row):
    with pytest.raises(FlysharkError, match="looks like a hex dump"):
        parse_hex(f"{row}\n{row}")


def test_zeros_before_a_whole_frame_are_no_dump():
    assert parse_hex(f"00000000 {HELLO.hex()}") == bytes(4) + HELLO


def test_a_frame_wrapped_over_lines_is_pointed_out():
    done = flyshark("decode", input=PROVISION.hex("\n", -30) + "\n")
    assert (done.returncode, done.stderr) == (
        1,
        "flyshark: together these lines are one frame; give it on one line\n",
    )


def test_no_input_is_no_pass():
    done = flyshark("decode", input="")
    assert (done.returncode, done.stderr) == (2, "flyshark: stdin: is empty\n")
