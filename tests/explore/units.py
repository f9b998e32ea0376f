"""Units of work, in a module that worker processes can import."""

import os
import time
from pathlib import Path


def square(number):
    time.sleep(0.01 * (number % 3))
    if number < 0:
        raise ValueError(f"unit {number}")
    return number * number


def hang(folder, number):
    Path(folder, f"began-{os.getpid()}").touch()
    try:
        time.sleep(600)
    finally:
        Path(folder, f"unwound-{os.getpid()}").touch()


def die(number):
    os._exit(9)
