"""All ranks' rounds, run in one process.

It is as unkind as MPI may be: a send ends only once it is received, its bytes are read at that
moment, and a rank starts a round only when its last one is over.
"""

from collections import Counter, defaultdict, deque

import numpy as np
from oracle import combine, is_narrow

from hpcshard.device.views import add_views
from hpcshard.plan.cyclic.views import with_views
from hpcshard.plan.rounds.schedule import ON_HOST, Leg, schedule_of
from hpcshard.plan.steps import ALL_GATHER, BROADCAST, Copy, Reduce, Region
from hpcshard.transport.choice import Choice
from hpcshard.transport.seam import run_in_array


class Rank:
    def __init__(self, number, schedule, arrays, on_gpu):
        self.number, self.schedule, self.rounds = number, schedule, deque(schedule.rounds)
        scratch = np.full(schedule.scratch_bytes, 0x55, np.uint8)
        self.arrays = [*arrays, *(view(scratch, span) for span in schedule.scratch)]
        self.now, self.open, self.on_gpu = None, 0, on_gpu

    def at(self, where):
        if isinstance(where, Region):
            return self.arrays[where.array][where.index]
        message = self.now.receives[where.message]
        return view(
            self.arrived[where.message], where._replace(offset=where.offset - message.offset)
        )

    def begin(self):
        self.now = now = self.rounds.popleft()
        self.arrived = [None] * len(now.receives)
        self.open = len(now.sends) + len(now.receives)
        self.do([op for op in now.before if isinstance(op.target, Region)] + now.meanwhile)
        if now.way.in_step and now.way.whole:
            assert all(run_in_array(m, self.arrays) for m in now.sends + now.receives)
        if now.way.pattern:
            self.check_collective(now.way.pattern)

    def end(self):
        self.do(self.now.afterwards)
        self.now = None

    def do(self, ops):
        for op in ops[::-1] if self.on_gpu else ops:  # there, no box may count on an earlier one
            if isinstance(op, Reduce):
                how = op.reduction
                wide = np.float32 if is_narrow(how.dtype) else how.dtype
                terms = [self.at(term).astype(wide) for term in op.terms]
                total = combine(terms, "sum" if how.op == "avg" else how.op)
                with np.errstate(all="ignore"):
                    self.at(op.target)[...] = total / how.divisor if how.divisor > 1 else total
            else:
                self.at(op.target)[...] = self.at(op.source) if isinstance(op, Copy) else op.value

    def check_collective(self, pattern):
        now, grid = self.now, pattern.grid(self.number)
        others = set() if grid is None else set(grid.ravel().tolist()) - {self.number}
        receivers, senders = ([m.peer for m in part] for part in (now.sends, now.receives))
        for peers in receivers, senders:
            assert len(set(peers)) == len(peers) and set(peers) <= others
        if pattern.kind in (ALL_GATHER, BROADCAST) and receivers:
            assert set(receivers) == others and len({m[1:3] for m in now.sends}) == 1
        if pattern.kind == BROADCAST:
            assert set(senders) <= {pattern.root} and (not receivers or self.number == pattern.root)
        if pattern.kind == ALL_GATHER and receivers:
            assert self.packed(now.own) == self.packed(now.sends[0].regions)

    def packed(self, regions):
        return b"".join(self.at(where).tobytes() for where in regions)


def view(buffer, span):
    assert span.offset % span.dtype.itemsize == 0
    return np.ndarray(span.shape, span.dtype, buffer, span.offset)


def simulate(routes, arrays, budget, terms=None, preference="auto", nodes=None):
    """Run routes on ``arrays[rank]``; return the schedules, and the bytes by (sender, receiver)."""
    ranks = {}
    for rank, own in arrays.items():
        legs, policy = [Leg(route, (2 * k, 2 * k + 1)) for k, route in enumerate(routes)], ON_HOST
        legs, views = with_views(legs, rank)
        own = add_views(own, views) if views else own
        if terms:
            choice = Choice(legs, terms, preference, nodes, np.array(sorted(arrays)), rank)
            legs, policy = choice.legs, choice.policy
        schedule = schedule_of(legs, rank, len(arrays), budget, policy)
        ranks[rank] = Rank(rank, schedule, own, terms and terms.any_on_gpu)
    patterns = {
        tuple(r.way.pattern for r in rank.rounds if r.way.pattern) for rank in ranks.values()
    }
    assert len(patterns) == 1, "all ranks have the same collectives, in the same order"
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
    data = sender.packed(sent.regions)
    assert len(data) == sent.nbytes == received.nbytes > 0
    number = next(k for k, message in enumerate(receiver.now.receives) if message is received)
    receiver.arrived[number] = np.frombuffer(data, np.uint8)
    sender.open -= 1
    receiver.open -= 1


def received_by(traffic):
    totals = Counter()
    for (_, receiver), nbytes in traffic.items():
        totals[receiver] += nbytes
    return totals


def sent_by(traffic):
    return received_by({pair[::-1]: nbytes for pair, nbytes in traffic.items()})
