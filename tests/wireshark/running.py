"""Run tshark with the plugin, away from the user's own Wireshark folders."""

import os
import re
import subprocess
from functools import cache
from tempfile import TemporaryDirectory

from flyology_wireshark import PLUGIN
from flyology_wireshark.tshark import complaint
from tests.support import tool

LOAD = ("-X", f"lua_script:{PLUGIN}")


def at_home(home):
    ignored = ("XDG_CONFIG_HOME", "WIRESHARK_CONFIG_DIR")
    return {name: value for name, value in os.environ.items() if name not in ignored} | {"HOME": str(home)}


def run_tshark(*arguments, home=None, **options):
    with TemporaryDirectory() as empty:
        command = [tool("tshark"), *map(str, arguments)]
        return subprocess.run(
            command, env=at_home(home or empty), capture_output=True, timeout=120, **options
        )


def tshark(*arguments, load=LOAD, **options):
    """Its output. It exits with 0 after a Lua error, so stderr must be quiet too."""
    result = run_tshark(*load, *arguments, **options)
    assert (result.returncode, complaint(result.stderr)) == (0, ""), complaint(result.stderr)
    return result.stdout.decode()


def fields(*names):
    return ["-T", "fields", *(f"-e{name}" for name in names)]


@cache
def release():
    return tuple(map(int, re.search(r"(\d+)\.(\d+)\.", tshark("-v", load=())).groups()))
