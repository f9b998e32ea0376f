"""Flyology over TCP, on any port.

`connection` and `lane` define the result, a segment at a time. `bulk` gives the same for clean traffic.
"""
