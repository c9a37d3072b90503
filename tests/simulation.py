"""All ranks' rounds, run in one process.

It is as unkind as MPI may be. A send ends only once it is received, and its bytes are read at that
moment. A receive spoils its memory as soon as it is posted. A collective ends only when all its
ranks have started it. Rounds overlap wherever the engine lets them.
"""

import os
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np

from hpcshard.device.host import bind
from hpcshard.device.interpreter import interpret
from hpcshard.device.views import view_of
from hpcshard.engine.choice import Chooser, Conditions
from hpcshard.engine.transport import run_in_array
from hpcshard.plan.batches import batches_of
from hpcshard.plan.joining import with_small_ones_joined
from hpcshard.plan.rounds import COLLECTIVES, CUDA_IPC, EAGER, MESSAGES, SHARED, Choice
from hpcshard.plan.schedule import Schedule, by_messages
from hpcshard.plan.stages import ALL_GATHER, BROADCAST, DEFAULT_BUDGET, TensorRoute
from hpcshard.runtime.compiled import CORE
from hpcshard.runtime.eager import EAGER_BYTES
from hpcshard.runtime.segment import DONE, create_memory, half_bytes

MOST_REQUESTS = 64
GARBAGE = 0x55


class Setting(NamedTuple):
    """What the ranks of a call have agreed on."""

    conditions: Conditions | None = None
    """None is MPI's messages between host arrays."""
    preference: str = "auto"
    nodes: np.ndarray | None = None
    checked: bool = False
    """Whether the first round goes with the check if it can: in one segment, or eagerly."""
    compiled: bool = False
    """Whether the compiled core runs the rounds in shared memory, in real segments."""


PLAIN = Setting()


def numbered(routes):
    """Give each route an input and an output of its own."""
    return [TensorRoute(route, (2 * k, 2 * k + 1)) for k, route in enumerate(routes)]


def schedule_of(routes, rank, members, budget=DEFAULT_BUDGET, setting=PLAIN):
    """Plan as a request does."""
    routes, members = with_small_ones_joined(routes), np.array(sorted(members))
    conditions, preference, nodes, checked, _ = setting
    policy, check = by_messages(budget, len(members)), Choice(EAGER, 0, EAGER_BYTES)
    if conditions:
        chooser = Chooser(routes, conditions, preference, nodes, members, rank)
        routes, policy, check = chooser.routes, chooser.policy, chooser.shared
        assert not checked or (conditions.segments and len(check.near) == len(members))
    policy = policy._replace(check=check if checked else None)
    return Schedule(routes, rank, len(members), budget, policy)


def simulate(routes, arrays, budget=DEFAULT_BUDGET, setting=PLAIN):
    """Run routes on ``arrays[rank]``; return the schedules, and the bytes by (sender, receiver).

    The routes are those of all ranks, or a dict that has each rank's TensorRoutes.
    """
    by_rank = routes if isinstance(routes, dict) else dict.fromkeys(arrays, numbered(routes))
    schedules = {r: schedule_of(by_rank[r], r, arrays, budget, setting) for r in arrays}
    job = Job(setting)
    job.ranks = {r: Rank(job, r, schedules[r], arrays[r]) for r in arrays}
    assert len({schedule.carries_check for schedule in schedules.values()}) == 1
    assert len({rank.synchronising_rounds() for rank in job.ranks.values()}) == 1
    job.run()
    return schedules, job.traffic


class Job:
    """What lies between the ranks."""

    def __init__(self, setting):
        self.setting, self.ranks, self.traffic = setting, {}, Counter()
        self.sends, self.receives = defaultdict(deque), defaultdict(deque)
        self.posted = set()
        """The pairs of ranks that may have a message to deliver."""
        self.entered = Counter()
        """How often a rank has entered a kind of barrier, by (kind, rank)."""
        self.memories = {}
        self.events = 0

    def run(self):
        running = {number: rank.run() for number, rank in self.ranks.items()}
        try:
            while running:
                before = self.events, len(running)
                running = {n: steps for n, steps in running.items() if next(steps, 0) is None}
                self.deliver()
                assert (self.events, len(running)) != before, f"deadlock on ranks {[*running]}"
        finally:
            for descriptor in self.memories.values():
                os.close(descriptor)

    def deliver(self):
        while self.posted:
            pair = self.posted.pop()
            while self.sends[pair] and self.receives[pair]:
                (source, sending), (target, receiving) = (
                    queues[pair].popleft() for queues in (self.sends, self.receives)
                )
                assert len(source) == len(target) > 0
                target[:] = source
                sending.open -= 1
                receiving.open -= 1
                self.events += 1

    def enter(self, kind, rank, members):
        """Enter a barrier, and return a function that tells whether all members have."""
        self.entered[kind, rank] += 1
        self.events += 1
        count = self.entered[kind, rank]
        return lambda: all(self.entered[kind, member] >= count for member in members)


class Exchange:
    """One round's messages: ``payloads`` is what MPI sees, and ``packed`` what operations see."""

    def __init__(self, now, rank):
        self.round, self.payloads, self.packed = now, [], []
        self.batches, self.open = deque(batches_of(now, rank)), 0
        self.all_have_started = lambda: True
        if now.choice.transport in (COLLECTIVES, EAGER):
            self.batches = deque([(range(len(now.receives)), range(len(now.sends)))])


class Rank:
    def __init__(self, job, number, schedule, arrays):
        self.job, self.number, self.schedule = job, number, schedule
        self.parts = [(part.transport, list(part)) for part in schedule.parts]
        scratch = garbage(schedule.scratch_bytes)
        self.arrays = [*arrays[: schedule.arrays], *(view_of(scratch, r) for r in schedule.scratch)]
        self.halves = np.split(garbage(2 * schedule.round_bytes), 2)
        self.shared = deque([None, None], maxlen=2)
        """What it has packed for the last two barriers: the bytes for each peer."""
        self.conditions = job.setting.conditions or Conditions(0)
        self.segment = None

    def synchronising_rounds(self):
        """List the barriers and the collectives, which all ranks have to take in one order."""
        choices = [now.choice for _, rounds in self.parts for now in rounds]
        kinds = SHARED, COLLECTIVES, EAGER
        return tuple((c.transport, c.pattern) for c in choices if c.transport in kinds)

    def run(self):
        if self.schedule.carries_check:
            transport, (first, *others) = self.parts[0]
            assert first.choice.transport == transport in (SHARED, EAGER)
            assert transport == SHARED or not others
            assert all(op.target.buffer < 0 for op in first.pack), "an array changes unchecked"
        for number, (transport, rounds) in enumerate(self.parts):
            for now in rounds:
                self.check_round(now, transport)
            if transport != SHARED:
                yield from self.carry_by_mpi(rounds)
            elif self.job.setting.compiled:
                yield from self.carry_in_the_core(rounds, self.schedule.carries_check > number)
            else:
                yield from self.carry_in_a_segment(rounds)

    def do(self, ops, messages=()):
        # On a GPU, no box may count on an earlier one.
        interpret(ops[::-1] if self.conditions.any_on_gpu else ops, [*self.arrays, *messages[::-1]])

    def carry_in_a_segment(self, rounds):
        for now in rounds:
            if now.choice.transport != SHARED:
                self.do(now.pack + now.local + now.unpack)
                continue
            half = garbage(now.shared_bytes)
            sent = {m.peer: half[m.offset : m.offset + m.nbytes] for m in now.sends}
            self.do(now.pack, [*sent.values()])
            self.shared.append(sent)
            all_have_entered = self.job.enter(SHARED, self.number, now.choice.near)
            self.do(now.local)
            while not all_have_entered():
                yield
            received = [self.read_from(message.peer) for message in now.receives]
            assert [len(data) for data in received] == [message.nbytes for message in now.receives]
            self.do(now.unpack, [None] * len(sent) + received)

    def read_from(self, peer):
        ahead = self.job.entered[SHARED, peer] - self.job.entered[SHARED, self.number]
        return self.job.ranks[peer].shared[1 - ahead][self.number]

    def carry_in_the_core(self, rounds, with_check):
        near = sorted(next(now.choice.near for now in rounds if now.choice.transport == SHARED))
        if self.segment is None:
            if near[0] not in self.job.memories:
                self.job.memories[near[0]] = create_memory(0, len(near))
            sizes = len(near), half_bytes(len(near)), near.index(self.number)
            self.segment = CORE.module.Segment(self.job.memories[near[0]], *sizes, True)

        def for_the_core(now):
            sides = (now.sends, now.receives) if now.choice.transport == SHARED else ()
            listed = [[(near.index(m.peer), m.offset, m.nbytes) for m in side] for side in sides]
            return now.pack, now.local, now.unpack, *listed

        table, position = bind(map(for_the_core, rounds), self.arrays, self.segment), 0
        call_hash = bytes(16) if with_check else None
        while (status := table.run(self.arrays, call_hash, position, 0.0, False)) > 0:
            self.job.events += status != position
            position = status
            yield
        assert status == DONE
        self.job.events += 1

    def carry_by_mpi(self, rounds):
        last, overlaps = None, False
        for number, now in enumerate(rounds):
            transport, pattern = now.choice.transport, now.choice.pattern
            if last and (now.depends or not overlaps or not (now.sends or now.receives)):
                yield from self.complete(last)
                last = None
            exchange = self.prepare(now, self.halves[number % 2])
            self.do(now.pack, exchange.packed)
            if transport == COLLECTIVES and (grid := pattern.grid(self.number)) is not None:
                self.check_collective(now, set(grid.ravel().tolist()) - {self.number})
                exchange.all_have_started = self.job.enter(pattern, self.number, grid.ravel())
            overlaps = transport in (MESSAGES, COLLECTIVES) and len(exchange.batches) == 1
            self.post_a_batch(exchange, last)
            self.do(now.local)
            if last:
                yield from self.complete(last)
            last = exchange
        if last:
            yield from self.complete(last)

    def prepare(self, now, buffer):
        exchange, choice = Exchange(now, self.number), now.choice
        buffer = garbage(now.buffer_bytes) if choice.transport == EAGER else buffer
        send_buffer = garbage(now.shared_bytes)
        for number, message in enumerate(now.sends + now.receives):
            if choice.transport == CUDA_IPC and message.peer in choice.near:
                memory = send_buffer if number < len(now.sends) else garbage(message.nbytes)
            elif choice.transport != EAGER and (run := self.in_array(message)) is not None:
                exchange.payloads.append(run)
                exchange.packed.append(None)
                continue
            else:
                assert not choice.direct, "a message needs a buffer, but there is none"
                memory = buffer
            assert message.offset + message.nbytes <= len(memory)
            exchange.payloads.append(memory[message.offset : message.offset + message.nbytes])
            exchange.packed.append(exchange.payloads[-1])
        return exchange

    def in_array(self, message):
        """Return a message's bytes in one of the arrays, if MPI is given those."""
        conditions, run = self.conditions, run_in_array(message, self.arrays)
        is_visible = conditions.mpi_sees_gpu or not conditions.any_on_gpu
        # Unless all arrays are dense, those of odd ranks stand for strided ones.
        if not (run and is_visible and (conditions.dense or self.number % 2 == 0)):
            return None
        array = self.arrays[run[0]]
        if not array.flags.c_contiguous:
            return None
        return array.reshape(-1).view(np.uint8)[run[1] : run[1] + message.nbytes]

    def post_a_batch(self, exchange, overlapping=None):
        job, now, (receives, sends) = self.job, exchange.round, exchange.batches.popleft()
        for number in receives:
            pair, payload = (now.receives[number].peer, self.number), exchange.payloads
            payload[len(now.sends) + number][:] = GARBAGE
            job.receives[pair].append((payload[len(now.sends) + number], exchange))
            job.posted.add(pair)
        for number in sends:
            pair = self.number, now.sends[number].peer
            job.sends[pair].append((exchange.payloads[number], exchange))
            job.posted.add(pair)
        job.events += 1
        exchange.open = len(receives) + len(sends)
        if now.choice.transport != COLLECTIVES:
            assert exchange.open + (overlapping.open if overlapping else 0) <= MOST_REQUESTS

    def complete(self, exchange):
        while exchange.open or exchange.batches or not exchange.all_have_started():
            if exchange.open or not exchange.batches:
                yield
            else:
                self.post_a_batch(exchange)
        self.do(exchange.round.unpack, exchange.packed)

    def check_round(self, now, transport):
        choice = now.choice
        for messages in now.sends, now.receives:
            assert len({message.peer for message in messages}) == len(messages)
            assert not messages or choice.transport == transport
            assert all(choice.carries(message.peer) and message.nbytes for message in messages)
        for message in now.sends:
            self.job.traffic[self.number, message.peer] += message.nbytes
            assert transport != EAGER or message.nbytes <= EAGER_BYTES
        if choice.transport == SHARED:
            assert now.shared_bytes <= half_bytes(len(choice.near)) and not now.buffer_bytes
        for op in now.pack + now.unpack:
            packed = [region for region in (op.target, *op.sources) if region.buffer < 0]
            assert not any(region.start[0] % region.dtype.itemsize for region in packed)

    def check_collective(self, now, others):
        pattern = now.choice.pattern
        receivers, senders = ({m.peer for m in side} for side in (now.sends, now.receives))
        assert receivers | senders <= others
        if pattern.kind in (ALL_GATHER, BROADCAST) and receivers:
            assert receivers == others and len({(m.offset, m.nbytes) for m in now.sends}) == 1
        if pattern.kind == BROADCAST:
            assert senders <= {pattern.root} and (not receivers or self.number == pattern.root)
        if pattern.kind == ALL_GATHER and receivers:
            own, sent = self.bytes_in(now.own), self.bytes_in(now.sends[0].regions)
            assert own == sent or len(own) < len(sent)  # a part of it is not taken for the message

    def bytes_in(self, regions):
        return b"".join(view_of(self.arrays[r.buffer], r).tobytes() for r in regions)


def garbage(nbytes):
    return np.full(nbytes, GARBAGE, np.uint8)


def received_by(traffic):
    totals = Counter()
    for (_, receiver), nbytes in traffic.items():
        totals[receiver] += nbytes
    return totals


def sent_by(traffic):
    return received_by({pair[::-1]: nbytes for pair, nbytes in traffic.items()})
