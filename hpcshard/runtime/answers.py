"""Telling all members of a group what each of them says, in log(p) steps."""

import json
from collections.abc import Mapping

import numpy as np

from .group import Group
from .ranks import Runs, join_runs
from .tasks import Steps

Answers = dict[str, dict[str, Runs]]
"""For each question, the distinct answers and the ranks that gave each."""

_LARGEST_MESSAGE = 1 << 28


def allgather_answers(group: Group, mine: Mapping[str, str]) -> Steps[Answers]:
    """Give all members the answers of all. Equal answers travel once, however many ranks give them.

    Questions and answers come out in the order of the lowest rank that gave them.
    """
    here = group.rank
    answers: Answers = {question: {text: [[here, here + 1]]} for question, text in mine.items()}
    position = group.position
    reach = position & -position or group.size  # a binomial tree, rooted at position 0
    distances = [1 << k for k in range(group.size.bit_length()) if 1 << k < reach]
    children = [int(group.members[position + d]) for d in distances if position + d < group.size]
    for child in children:
        for question, theirs in _decode((yield from receive_bytes(group, child))).items():
            ours = answers.setdefault(question, {})
            for text, runs in theirs.items():
                ours[text] = join_runs(ours.get(text, []) + runs)
    if group.size == 1:
        return answers
    data = json.dumps(answers, ensure_ascii=False).encode(errors="surrogatepass")
    if position:
        parent = int(group.members[position - reach])
        yield from send_bytes(group, data, parent)
        data = yield from receive_bytes(group, parent)
    for child in reversed(children):
        yield from send_bytes(group, data, child)
    return _decode(data) if position else answers


def send_bytes(group: Group, data: bytes, peer: int) -> Steps[None]:
    """Send any number of bytes."""
    parts = [np.array(len(data), np.int64), *_cut(memoryview(data))]
    yield from group.wait(([group.send(part, peer) for part in parts], [peer] * len(parts)))


def receive_bytes(group: Group, peer: int) -> Steps[bytes]:
    """Receive what `send_bytes` sent."""
    length = np.empty((), np.int64)
    yield from group.wait(([group.receive(length, peer)], [peer]))
    data = bytearray(int(length))
    parts = _cut(memoryview(data))
    yield from group.wait(([group.receive(part, peer) for part in parts], [peer] * len(parts)))
    return bytes(data)


def _cut(data: memoryview) -> list[memoryview]:
    return [data[at : at + _LARGEST_MESSAGE] for at in range(0, len(data), _LARGEST_MESSAGE)]


def _decode(data: bytes) -> Answers:
    answers: Answers = json.loads(data.decode(errors="surrogatepass"))
    return answers
