"""Failures of reading and writing, and how every rank comes to know of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import xxhash

from ..runtime.agreement import compare, list_errors
from ..runtime.channel import Channel
from ..runtime.ranks import name_ranks
from ..runtime.survey import Answers, survey

_FAILURE = "(failure)"


class CheckpointError(OSError):
    """A file is missing or damaged, or reading or writing it failed on some rank.

    All ranks of the call raise it, and the job can go on. A failed save has harmed no file.
    """

    __module__ = "hpcshard"


class Crew:
    """The ranks at work on one file. A rank that fails keeps in step until all have heard of it."""

    def __init__(self, channel: Channel, operation: str, path: str) -> None:
        self.channel, self.operation, self.path = channel, operation, path
        self.leads = channel.position == 0
        self.failure: Exception | None = None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Note an error in the block, for the next `check` or `confer` to raise everywhere."""
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error

    def check(self) -> None:
        """Raise on all ranks if any has failed."""
        if not self.alike("file access"):
            self.confer({})

    def alike(self, text: str) -> bool:
        """Tell all ranks whether they have the same text, and none has failed."""
        digest = xxhash.xxh3_128_digest(text.encode(errors="surrogatepass"), bool(self.failure))
        return self.channel.run(self.operation, compare(self.channel, digest)) and not self.failure

    def confer(self, mine: Mapping[str, str]) -> Answers:
        """Pool what the ranks have to say, or raise on all if any has failed."""
        if self.failure:
            mine = {_FAILURE: reason(self.failure)}
        answers = self.channel.run(self.operation, survey(self.channel, mine))
        if _FAILURE in answers:
            failures = answers[_FAILURE]
            text = list_errors(failures)
            if len(failures) == 1:
                ((text, runs),) = failures.items()
                if self.channel.size > 1:
                    text += f" (on {name_ranks(runs)})"
            raise CheckpointError(
                f"cannot {self.operation} {self.path!r}: {text}"
            ) from self.failure
        return answers

    def announce(self, text: str) -> str:
        """Give all ranks the leader's text."""
        return next(iter(self.confer({"news": text} if self.leads else {})["news"]))


def reason(error: Exception) -> str:
    """Say in a few words why a file could not be used."""
    if isinstance(error, CheckpointError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {error.filename!r}" if error.filename else "")
    return f"{type(error).__name__}: {error}"
