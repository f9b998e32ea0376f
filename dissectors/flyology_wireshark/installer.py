"""Put the plugin and its colouring rules in the user's Wireshark folders, and take them out again."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from flyology_scapy.errors import FlysharkError
from flyology_scapy.files import StrPath, replacing
from flyology_wireshark.tshark import complaint, find_tshark

PLUGIN = Path(__file__).with_name("lua") / "flyology.lua"
COLOURING_RULES = Path(__file__).with_name("colorfilters")

_SIGNATURE = b"-- flyshark's Wireshark plugin"  # how every release of it begins
_NO_SOURCES = "local sources = {}\n"
_COPIED_DEFAULTS = b"# flyshark made this file: its rules, then Wireshark's own.\n"


class _Files(NamedTuple):
    plugin: Path
    colours: Path
    default_colours: Path


def bundle() -> bytes:
    """The plugin as one file."""
    modules = sorted(set(PLUGIN.parent.glob("*.lua")) - {PLUGIN})
    sources = "".join(
        f"sources.{each.stem} = [=====[\n{each.read_text('utf-8')}]=====]\n" for each in modules
    )
    return PLUGIN.read_text("utf-8").replace(_NO_SOURCES, _NO_SOURCES + sources).encode()


def install(folder: StrPath | None = None, *, colours: bool = True, tshark: StrPath = "tshark") -> list[Path]:
    """Gives the files that now hold it. A `folder` gets only the plugin, and needs no tshark."""
    files = None if folder else _ask(tshark)
    plugin = _own(files.plugin if files else Path(folder or "", PLUGIN.name))
    _write(plugin, bundle())
    if not (files and colours):
        return [plugin]
    # A personal file replaces Wireshark's own rules, so a new one must carry them.
    is_new = not files.colours.exists()
    present = _lines(files.default_colours if is_new else files.colours)
    names = set(map(_rule_name, present))
    # The first rule that matches wins, and Wireshark has one for all of TCP.
    if added := [line for line in _lines(COLOURING_RULES) if _rule_name(line) not in names]:
        _write(files.colours, b"".join([_COPIED_DEFAULTS * is_new, *added, *present]))
    return [plugin, files.colours]


def uninstall(folder: StrPath | None = None, *, tshark: StrPath = "tshark") -> list[Path]:
    """Gives the files that it removed or changed."""
    files = None if folder else _ask(tshark)
    plugin = _own(files.plugin if files else Path(folder or "", PLUGIN.name))
    changed = []
    # The rules go first: without the plugin, Wireshark complains of them at every start.
    if files:
        ours, present = set(map(_rule_name, _lines(COLOURING_RULES))), _lines(files.colours)
        kept = [line for line in present if _rule_name(line) not in ours and line != _COPIED_DEFAULTS]
        if _COPIED_DEFAULTS in present and kept == _lines(files.default_colours):
            files.colours.unlink()
        elif kept != present:
            _write(files.colours, b"".join(kept))
        changed += [files.colours] * (kept != present)
    if plugin.exists():
        plugin.unlink()
        changed.insert(0, plugin)
    return changed


def _ask(tshark: StrPath) -> _Files:
    """The folders depend on the system, the release and the environment, so tshark is asked for them."""
    try:
        program = find_tshark(tshark)
    except FlysharkError as error:
        raise FlysharkError(f"{error}, or name Wireshark's plugin folder with --folder") from None
    answer = subprocess.run([program, "-G", "folders"], stdin=subprocess.DEVNULL, capture_output=True)
    rows = (line.partition(":") for line in os.fsdecode(answer.stdout).splitlines())
    folders = {name: Path(folder.strip()) for name, _, folder in rows}
    try:
        return _Files(
            folders["Personal Lua Plugins"] / PLUGIN.name,
            folders["Personal configuration"] / COLOURING_RULES.name,
            folders["Global configuration"] / COLOURING_RULES.name,
        )
    except KeyError:
        cause = complaint(answer.stderr) or "it was built without Lua"
        raise FlysharkError(f"{program}: names no folder for Lua plugins: {cause}") from None


def _own(plugin: Path) -> Path:
    """A link is refused too: writing through it would change a file that lies elsewhere."""
    is_foreign = plugin.exists() and (
        not plugin.read_bytes().startswith(_SIGNATURE) or plugin.samefile(PLUGIN)
    )
    if is_foreign or plugin.is_symlink():
        raise FlysharkError(f"{plugin}: flyshark did not install this file; move it away first")
    return plugin


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def _rule_name(line: bytes) -> bytes | None:
    """A rule is `@name@filter@colours`, after a `!` if it is switched off."""
    before, _, rest = line.partition(b"@")
    return rest.partition(b"@")[0] if before in (b"", b"!") else None


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
