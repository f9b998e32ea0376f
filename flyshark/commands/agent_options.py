"""What the commands that start a user's agent share: its command, and the provision that it takes."""

import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from flyology_scapy.protocol.wire import DIGEST_LENGTH, U64_MAX, Role

F = TypeVar("F", bound=Callable[..., Any])

LONGEST_S = 1e6


def seconds(text: str) -> float:
    """A click type: FloatRange lets NaN through."""
    if math.isnan(value := float(text)) or not 0 < value <= LONGEST_S:
        raise ValueError(f"{text} is not a number of seconds above 0")
    return value


def escaped_bytes(text: str) -> bytes:
    """A click type: text with escapes such as \\r, \\n and \\x00."""
    return os.fsencode(text).decode("unicode_escape").encode("latin-1")


def _identifier(text: str) -> int:
    if not 1 <= (value := int(text, 16 if text.lower().startswith("0x") else 10)) <= U64_MAX:
        raise ValueError(f"{text} is not from 1 to {U64_MAX}")
    return value


def _digest(text: str) -> bytes:
    if len(digest := bytes.fromhex(text)) != DIGEST_LENGTH:
        raise ValueError(f"a digest is {2 * DIGEST_LENGTH} hex digits")
    return digest


def provision_options(command: F) -> F:
    for option in (
        click.option("--provision-from", metavar="CAPTURE", help="Take the provision from a capture."),
        click.option("--role", type=click.Choice(Role, False), metavar="ROLE", help="The provision's role."),
        click.option("--digest", type=_digest, metavar="HEX", help="The provision's digest."),
        click.option("--epoch", "topology_epoch", type=_identifier, metavar="N", help="Its topology epoch."),
        click.option(
            "--schema", "topology_schema", type=_identifier, metavar="N", help="Its topology schema."
        ),
        click.option(
            "--signature",
            "application_signature",
            type=_identifier,
            metavar="N",
            help="The provision's application signature.",
        ),
    ):
        command = option(command)
    return command


def chosen_provision(provision_from: str | None, **fields: Any) -> dict[str, Any]:
    """The fields of a Provision that those options give. Flags beat the capture."""
    given = {name: value for name, value in fields.items() if value is not None}
    if provision_from is None:
        return given
    from flyology_sim.conform.provision import provision_in

    return provision_in(provision_from)._asdict() | given
