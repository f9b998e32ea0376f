"""The peer of `check -q`: a dpkt loop that only unpacks the frame headers of a capture."""

import struct
import sys

import dpkt

HEADER = struct.Struct(">4sHBBQQQQH6s")
FRAME_TAG = b"\x00\x0c\x00\x08flyology"
TAGS_LENGTH = 40

frames = 0
with open(sys.argv[1], "rb") as file:
    for _, packet in dpkt.pcapng.Reader(file):
        if packet.startswith(FRAME_TAG):
            HEADER.unpack_from(packet, TAGS_LENGTH)
            frames += 1
print(frames)
