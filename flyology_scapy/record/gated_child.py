"""A program that does not start until strace has attached to it."""

import ctypes
import os

from flyology_scapy.record.launching import Child, Program

_PR_SET_PTRACER = 0x59616D61


def gated_child(program: Program) -> tuple[Child, int]:
    """The child, and a descriptor: a byte written to it starts the program, and closing it gives up."""
    gate, opener = os.pipe()

    def wait_to_be_traced() -> None:
        os.close(opener)
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getppid()), 0, 0, 0)  # for Yama
        if not os.read(gate, 1):
            os._exit(0)

    child = Child(program, wait_to_be_traced)
    os.close(gate)
    return child, opener
