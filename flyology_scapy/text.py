"""Bytes from the wire as text that is safe to show."""


def wire_text(data: bytes) -> str:
    """UTF-8, with other bytes as `\\xNN`: the wire declares no encoding."""
    return data.decode("utf-8", "backslashreplace")


def printable(text: str) -> str:
    """One line that cannot drive a terminal: control and format characters are escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shown(data: bytes) -> str:
    return printable(wire_text(data))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
