"""All ranks' rounds, run in one process.

It is as unkind as MPI may be: a send ends only once it is received, its bytes are read at that
moment, and a rank starts a round only when its last one is over.
"""

from collections import Counter, defaultdict, deque

import numpy as np
from oracle import combine, is_narrow

from hpcshard.plan.schedule import HOST_PIECE, Leg, schedule_of
from hpcshard.plan.steps import Copy, Region


class Rank:
    def __init__(self, schedule, arrays):
        self.schedule, self.rounds = schedule, deque(schedule.rounds)
        scratch = np.full(schedule.scratch_bytes, 0x55, np.uint8)
        self.arrays = [*arrays, *(view(scratch, span) for span in schedule.scratch)]
        self.now, self.open = None, 0

    def at(self, where):
        if isinstance(where, Region):
            return self.arrays[where.array][where.index]
        return view(self.buffer, where)

    def begin(self):
        self.now = self.rounds.popleft()
        self.buffer = np.full(self.now.nbytes, 0x55, np.uint8)
        self.open = len(self.now.sends) + len(self.now.receives)
        for op in self.now.meanwhile:
            self.at(op.target)[...] = self.at(op.source) if isinstance(op, Copy) else op.value

    def end(self):
        for target, terms, how in self.now.afterwards:
            wide = np.float32 if is_narrow(how.dtype) else how.dtype
            op = "sum" if how.op == "avg" else how.op
            total = combine([self.at(term).astype(wide) for term in terms], op)
            with np.errstate(all="ignore"):
                self.at(target)[...] = total / how.divisor if how.divisor > 1 else total
        self.now = None


def view(buffer, span):
    assert span.offset % span.dtype.itemsize == 0
    return np.ndarray(span.shape, span.dtype, buffer, span.offset)


def simulate(routes, arrays, budget, piece_bytes=HOST_PIECE):
    """Run routes on ``arrays[rank]``; return the schedules, and the bytes by (sender, receiver)."""
    legs = [Leg(route, (2 * k, 2 * k + 1)) for k, route in enumerate(routes)]
    ranks = {
        rank: Rank(schedule_of(legs, rank, len(arrays), budget, piece_bytes), own)
        for rank, own in arrays.items()
    }
    sends, receives, traffic = defaultdict(deque), defaultdict(deque), Counter()
    ready = deque(ranks)
    while ready:
        number = ready.popleft()
        rank = ranks[number]
        if rank.open:
            continue
        if rank.now:
            rank.end()
        if not rank.rounds:
            continue
        rank.begin()
        ready.append(number)
        pairs = set()
        for message in rank.now.sends:
            sends[number, message.peer].append(message)
            pairs.add((number, message.peer))
        for message in rank.now.receives:
            receives[message.peer, number].append(message)
            pairs.add((message.peer, number))
        for pair in pairs:
            while sends[pair] and receives[pair]:
                sent, received = sends[pair].popleft(), receives[pair].popleft()
                deliver(ranks[pair[0]], sent, ranks[pair[1]], received)
                traffic[pair] += sent.nbytes
                ready.extend(pair)
    stuck = [number for number, rank in ranks.items() if rank.now or rank.rounds]
    assert not stuck, f"deadlock on ranks {stuck}"
    return {number: rank.schedule for number, rank in ranks.items()}, traffic


def deliver(sender, sent, receiver, received):
    data = b"".join(sender.at(where).tobytes() for where, _ in sent.pieces)
    assert len(data) == sent.nbytes == received.nbytes > 0
    receiver.buffer[received.offset : received.offset + len(data)] = np.frombuffer(data, np.uint8)
    for where, span in received.pieces:
        if where is not None:
            receiver.at(where)[...] = receiver.at(span)
    sender.open -= 1
    receiver.open -= 1


def received_by(traffic):
    totals = Counter()
    for (_, receiver), nbytes in traffic.items():
        totals[receiver] += nbytes
    return totals


def sent_by(traffic):
    return received_by({pair[::-1]: nbytes for pair, nbytes in traffic.items()})
