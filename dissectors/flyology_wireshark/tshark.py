"""Find tshark, and read its complaints."""

import shutil

from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath
from flyology_scapy.text import printable, wire_text


def find_tshark(tshark: StrPath) -> str:
    if found := shutil.which(str(tshark)):
        return found
    raise FlysharkError(f"{tshark}: not found; install Wireshark's tshark, and put it on PATH")


def complaint(stderr: bytes) -> str:
    lines = [line for line in wire_text(stderr).splitlines() if not line.startswith("Running as user")]
    return printable(" ".join(" ".join(lines).split()).removeprefix("tshark: ")[:600])
