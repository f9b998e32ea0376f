"""The Wireshark plugin, its installer and a pyshark reader. See docs/wireshark.md."""

from flyology_wireshark.installer import COLOURING_RULES, PLUGIN, install, uninstall
from flyology_wireshark.reader import WiresharkFrame, read_frames

__all__ = ["COLOURING_RULES", "PLUGIN", "WiresharkFrame", "install", "read_frames", "uninstall"]
