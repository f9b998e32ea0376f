"""The Wireshark plugin, its installer and a pyshark reader."""
