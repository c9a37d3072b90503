"""The manager against a plain model, in seeded sequences of everything that a job may do."""

import os
import random
import warnings

import numpy as np
import pytest
from job import LAST, RANK, S0, WORLD, check_tensor, line

import hpcshard as hs

pytestmark = pytest.mark.once

FAILURES = TypeError, hs.RankError


class Model:
    """What a directory holds, as the manual describes it. Each file is a number, its version."""

    def __init__(self):
        self.files, self.superseded = {}, set()

    def new_manager(self, keep):
        self.keep, self.failed = keep, False
        self.passed_over, self.warned_of = set(), set()

    def warns(self, step):
        latest = max(self.files.keys() - self.passed_over, default=step)
        is_news = latest > step and latest not in self.warned_of
        if is_news:
            self.warned_of.add(latest)
        return is_news

    def save(self, step, version):
        self.files[step] = version
        for later in self.passed_over:
            if later > step:
                del self.files[later]
                self.superseded.add(later)
        self.passed_over = set()
        if self.keep:
            for old in sorted(stored for stored in self.files if stored <= step)[: -self.keep]:
                del self.files[old]

    def restore(self, step):
        self.passed_over = {later for later in self.files if later > step}
        return self.files[step]

    def names(self):
        names = [f"step-{step:09d}.h5" for step in self.files]
        return sorted(names + [f"step-{step:09d}.h5.superseded" for step in self.superseded])


class Run:
    """Does each action to a real manager and to the model, and compares them."""

    def __init__(self, folder, seed):
        self.folder, self.rng, self.model = folder, random.Random(seed), Model()
        self.step = self.version = 0
        self.start()

    def start(self):
        keep = self.rng.choice([None, 1, 2, 3, 5])
        self.manager = hs.CheckpointManager(self.folder, keep, signals=())
        self.model.new_manager(keep)

    def new_manager(self):
        self.settle(self.manager.close)
        self.start()
        if self.rng.random() < 0.3:
            self.step = 0
        else:
            self.restore()

    def save(self):
        self.step, self.version = self.step + self.rng.choice([0, 1, 1, 2, 5]), self.version + 1
        state = {"x": hs.shard_tensor(np.arange(5) + self.version, line(), [S0])}
        async_op, is_bad = self.rng.random() < 0.5, self.rng.random() < 0.25
        if is_bad and RANK == LAST:
            state["bad"] = object()
        raises = self.model.failed or (is_bad and not async_op)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            expect(raises, lambda: self.manager.save(self.step, state, async_op=async_op))
        assert len(caught) == self.model.warns(self.step)
        self.model.failed = is_bad and not raises
        if not (is_bad or raises):
            self.model.save(self.step, self.version)

    def restore(self):
        state = self.manager.restore()
        if self.model.files:
            self.resume(max(self.model.files), state)
        else:
            assert state is None

    def rewind(self):
        step = self.rng.choice([*sorted(self.model.files), 999])
        target = {"x": hs.zeros(5, line(), [S0], dtype="int64")}
        if step in self.model.files:
            self.resume(step, self.manager.restore(step=step, into=target))
        else:
            with pytest.raises(hs.CheckpointError, match="no such file"):
                self.manager.restore(step=step, into=target)

    def resume(self, step, state):
        check_tensor(state["x"], np.arange(5) + self.model.restore(step))
        self.step = step

    def wait(self):
        self.settle(self.manager.wait)

    def settle(self, call):
        expect(self.model.failed, call)
        self.model.failed = False
        assert sorted(os.listdir(self.folder)) == self.model.names()
        assert self.manager.latest_step() == max(self.model.files, default=None)
        WORLD.Barrier()


def expect(raises, call):
    if raises:
        with pytest.raises(FAILURES, match="'bad'"):
            call()
    else:
        call()


@pytest.mark.parametrize("seed", range(3))
def test_the_manager_follows_the_model(shared, seed):
    run = Run(shared, seed)
    actions = [run.save, run.rewind, run.restore, run.wait, run.new_manager]
    for action in run.rng.choices(actions, weights=[8, 2, 1, 1, 1], k=60):
        action()
    run.restore()
    run.wait()
