"""The check that begins every communicating call: do all ranks mean the same thing?

Ranks compare a digest of the call's facts. Only if the digests differ do they exchange the facts
themselves, to raise the same, readable error everywhere.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import xxhash

from .channel import Channel
from .links.board import STAMP_BYTES, Board
from .pooling import Answers, pool_answers
from .ranks import Runs, from_runs, name_ranks
from .tasks import Steps

Facts = Mapping[str, str]
"""What ranks must agree on, by name. The first is always ``"operation"``."""

FEW = 8
"""Without a board, up to so many ranks check each other directly, in one step."""

ROOM = 1 << 17
"""Bytes of data that may follow the stamp, so that a small call is one exchange in all."""

_DIGEST_BYTES = STAMP_BYTES - 1
_OBJECTION = bytes(_DIGEST_BYTES)
_IN_STEP = b"in step".ljust(_DIGEST_BYTES)
_ERROR, _KIND, _ASKS, _OFFER = "(error)", "(kind of error)", "(asks)", "(offer)"
_WITHDRAWN = "(withdrawn)"
_MOST_SHOWN = 4


class RankError(RuntimeError):
    """Ranks disagree about a call, or some found their own arguments bad.

    All ranks of the call raise it. The call has changed nothing, and the job can go on.
    """

    __module__ = "hpcshard"


class Mailbox:
    """The buffers in which a few ranks exchange stamps, and any data that go with them."""

    def __init__(self, channel: Channel) -> None:
        peers = [rank for rank in channel.members.tolist() if rank != channel.rank]
        self.channel = channel
        self.outgoing = {peer: np.empty(STAMP_BYTES + ROOM, np.uint8) for peer in peers}
        self.incoming = {peer: np.empty(STAMP_BYTES + ROOM, np.uint8) for peer in peers}
        self._peers = peers * 2
        self._ours = [box.data[:STAMP_BYTES] for box in self.outgoing.values()]
        self._theirs = [box.data[:STAMP_BYTES] for box in self.incoming.values()]
        self._places = [channel.places.get(peer, peer) for peer in peers]
        self._receives = self._addressed(self.incoming, dict.fromkeys(peers, ROOM))
        self.bare = self.letters({})

    def letters(self, lengths: Mapping[int, int]) -> list[tuple[Any, int]]:
        """Prepare the sends of an exchange in which so many bytes of data go to each peer."""
        return self._addressed(self.outgoing, lengths)

    def _addressed(
        self, boxes: Mapping[int, Any], lengths: Mapping[int, int]
    ) -> list[tuple[Any, int]]:
        return [
            ((box.data[: STAMP_BYTES + lengths.get(peer, 0)], self.channel.byte), place)
            for (peer, box), place in zip(boxes.items(), self._places, strict=True)
        ]

    def exchange(self, stamp: bytes, letters: Sequence[tuple[Any, int]]) -> Steps[int | None]:
        """Send the letters. Return all ranks' flags together, or None if their digests differ."""
        channel = self.channel
        comm, tag, test_all = channel.comm, channel.tag, channel.test_all
        for ours in self._ours:
            ours[:] = stamp
        requests = []
        for box, peer in self._receives:
            requests.append(channel.incoming.Irecv(box, peer, tag))
        for letter, peer in letters:
            requests.append(comm.Isend(letter, peer, tag))
        waiting = requests, self._peers
        while not test_all(requests):
            yield waiting
        for theirs in self._theirs:
            if theirs.tobytes() != stamp:
                stamp = _combined(stamp, theirs.tobytes())
                if stamp.startswith(_OBJECTION):
                    return None
        return stamp[-1]


def mailbox_of(channel: Channel) -> Mailbox:
    """Return the mailbox of a channel of at most `FEW` ranks."""
    if channel.mailbox is None:
        channel.mailbox = Mailbox(channel)
    mailbox: Mailbox = channel.mailbox
    return mailbox


def digest_of(facts: Facts) -> bytes:
    """Condense the facts of a call."""
    return xxhash.xxh3_128_digest(json.dumps(facts).encode())


def stamp_of(digest: bytes, flags: int = 0) -> bytes:
    """Join a digest and up to eight flags."""
    return digest[:_DIGEST_BYTES] + bytes([flags])


def compare_stamps(channel: Channel, stamp: bytes) -> Steps[int | None]:
    """Tell every member which flags any has raised; or None, if their digests differ."""
    if channel.board is not None:
        return (yield from compare_on_board(channel.board, stamp))
    if channel.size <= FEW:
        mailbox = mailbox_of(channel)
        return (yield from mailbox.exchange(stamp, mailbox.bare))
    theirs = bytearray(STAMP_BYTES)
    for ahead, behind in channel.partners():
        requests = [channel.receive(theirs, behind), channel.send(stamp, ahead)]
        yield from channel.wait((requests, [behind, ahead]))
        if theirs != stamp:
            stamp = _combined(stamp, bytes(theirs))
    return None if stamp.startswith(_OBJECTION) else stamp[-1]


def compare_on_board(board: Board, stamp: bytes) -> Steps[int | None]:
    """Do `compare_stamps` in one meeting, which also hands over what is written on its side."""
    waiting = board.arrive(stamp)
    while not board.all_have_arrived():
        yield waiting
    for other in board.stamps_other_than(stamp):
        stamp = _combined(stamp, other)
    return None if stamp.startswith(_OBJECTION) else stamp[-1]


def compare(channel: Channel, digest: bytes) -> Steps[bool]:
    """Tell every member whether all have the same digest."""
    return (yield from compare_stamps(channel, stamp_of(digest))) is not None


def poll(channel: Channel, flags: int) -> Steps[int]:
    """Tell members that are known to be in the same call which flags any of them has raised."""
    raised = yield from compare_stamps(channel, stamp_of(_IN_STEP, flags))
    if raised is None:
        raise RankError("the ranks are in different calls; unset HPCSHARD_CHECK to see which")
    return raised


def agree(channel: Channel, facts: Facts) -> Steps[None]:
    """Return on all members if they have the same facts, else raise on all."""
    while not (yield from compare(channel, digest_of(facts))):
        yield from explain(channel, facts)


def explain(channel: Channel, facts: Facts, offer: str = "") -> Steps[None]:
    """Follow up a failed comparison by raising the reason.

    It returns only if the comparison is to be repeated: because some ranks `ask`, who have then
    been given ``offer``, or because some were still in a call that they have withdrawn from.
    """
    if answers := (yield from pool_unless_withdrawn(channel, {**facts, _OFFER: offer})):
        _raise_any_fault(facts["operation"], answers)


def ask(channel: Channel, operation: str, offer: str) -> Steps[list[str]]:
    """Take part in a call's check without knowing all its facts, and learn the others' offers."""
    answers = yield from _object(channel, {"operation": operation, _ASKS: "", _OFFER: offer})
    _raise_any_fault(operation, answers)
    return list(answers[_OFFER])


def object_to(channel: Channel, operation: str, error: Exception) -> Steps[NoReturn]:
    """Take part in a call's check, to say that this rank's arguments are bad.

    If all ranks made the same kind of mistake each raises its own error, else a `RankError`.
    """
    kind = type(error).__name__
    mine = {"operation": operation, _KIND: kind, _ERROR: f"{kind}: {error}"}
    answers = yield from _object(channel, mine)
    if len(from_runs(answers[_KIND][kind])) == channel.size:
        raise error
    raise RankError(f"{operation}: {list_errors(answers[_ERROR])}") from error


def list_errors(errors: Mapping[str, Runs]) -> str:
    """Say which ranks failed, and how."""
    return _some([f"{name_ranks(runs)} failed with {text}" for text, runs in errors.items()], "; ")


def list_differences(values: Mapping[str, Runs]) -> str:
    """Say which ranks have which value."""
    return _some([f"{text} on {name_ranks(runs)}" for text, runs in values.items()], ", ")


def _object(channel: Channel, mine: Facts) -> Steps[Answers]:
    while True:
        yield from compare(channel, _OBJECTION)
        if answers := (yield from pool_unless_withdrawn(channel, mine)):
            return answers


def pool_unless_withdrawn(channel: Channel, mine: Facts) -> Steps[Answers | None]:
    """Pool answers. A call that its rank has withdrawn from ends here, and the others get None."""
    if channel.engine.is_withdrawn(channel.line):
        yield from pool_answers(channel, {_WITHDRAWN: ""})
        raise RankError(f"{mine['operation']} was interrupted, and the other ranks never made it")
    answers = yield from pool_answers(channel, mine)
    return None if _WITHDRAWN in answers else answers


def _combined(stamp: bytes, other: bytes) -> bytes:
    digest = stamp if stamp[:_DIGEST_BYTES] == other[:_DIGEST_BYTES] else _OBJECTION
    return stamp_of(digest, stamp[-1] | other[-1])


def _raise_any_fault(operation: str, answers: Answers) -> None:
    if _ERROR in answers:
        raise RankError(f"{operation}: {list_errors(answers[_ERROR])}")
    for name, values in answers.items():
        if len(values) > 1 and name != _OFFER:
            raise RankError(f"{operation}: ranks disagree on {name}: {list_differences(values)}")
    if _ASKS not in answers:
        raise RankError(f"{operation}: ranks disagree on the form of the call's arguments")


def _some(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST_SHOWN} more"] if len(items) > _MOST_SHOWN else []
    return separator.join(items[:_MOST_SHOWN] + more)
