"""Printing. Text may come from a file, so it never reaches a terminal as control codes."""

import json
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from ..plan.description import format_table


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    """Write a number with its noun."""
    return f"{number} {noun}{'s' * (number != 1)}"


def say(*lines: str) -> None:
    """Print lines."""
    _write(sys.stdout, lines)


def complain(line: str) -> None:
    """Print one line to stderr."""
    _write(sys.stderr, [line])


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows in aligned columns."""
    say(*format_table([[printable(cell) for cell in row] for row in rows]).split("\n"))


def say_json(value: Any) -> None:
    """Print a value as JSON, all in ASCII."""
    print(json.dumps(value, indent=2))


def _write(stream: TextIO, lines: Sequence[str]) -> None:
    text, encoding = "".join(printable(line) + "\n" for line in lines), stream.encoding or "ascii"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
