"""The peer of `check -q` over TCP: dpkt parsing each packet down to its TCP payload."""

import sys

import dpkt

payload_bytes = 0
with open(sys.argv[1], "rb") as file:
    for _, packet in dpkt.pcap.UniversalReader(file):
        payload_bytes += len(dpkt.ethernet.Ethernet(packet).data.data.data)
print(payload_bytes)
