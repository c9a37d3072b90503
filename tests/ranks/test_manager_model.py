"""The manager against a plain model, in seeded sequences of everything that a job may do."""

import collections
import os
import random

import numpy as np
import pytest
from job import LAST, RANK, S0, WORLD, check_tensor, line

import hpcshard as hs

pytestmark = pytest.mark.once

FAILURES = TypeError, hs.RankError


class Model:
    """What a directory holds, as the manual describes it. Each file is a number, its version."""

    def __init__(self):
        self.files, self.metrics, self.superseded = {}, {}, collections.defaultdict(list)

    def new_manager(self, keep, every, best):
        self.keep, self.every, self.best, self.failed = keep, every, best, False
        self.passed_over, self.current = set(), None

    def save(self, step, version, metric):
        inherits = metric is None and step == self.current
        self.metrics[version] = self.metrics[self.files[step]] if inherits else metric
        is_new_run = self.current is None and max(self.files, default=-1) >= step
        for old in list(self.files):
            if is_new_run or old in self.passed_over or old > step or old == step != self.current:
                self.superseded[old].append(self.files.pop(old))
        self.files[step], self.passed_over, self.current = version, set(), step
        if self.keep:
            best = self.ranking()[: self.best or 0]
            for old in sorted(self.files)[: -self.keep]:
                if old not in best and not (self.every and old % self.every == 0):
                    del self.files[old]

    def ranking(self):
        metrics = {step: self.metrics[version] for step, version in self.files.items()}
        return sorted((step for step in metrics if metrics[step] is not None), key=metrics.get)

    def restore(self, step):
        self.passed_over, self.current = {later for later in self.files if later > step}, step
        return self.files[step]

    def versions(self):
        found = {f"step-{step:09d}.h5": version for step, version in self.files.items()}
        for step, versions in self.superseded.items():
            for k, version in enumerate(versions, start=1):
                found[f"step-{step:09d}.h5.superseded{f'-{k}' * (k > 1)}"] = version
        return found


class Run:
    """Does each action to a real manager and to the model, and compares them."""

    def __init__(self, folder, seed):
        self.folder, self.rng, self.model = folder, random.Random(seed), Model()
        self.step = self.version = 0
        self.start()

    def start(self):
        keep = self.rng.choice([None, 1, 2, 3, 5])
        every, best = self.rng.choice([None, 4]), self.rng.choice([None, 1, 2])
        policy = {"keep_every": every, "keep_best": best}
        self.manager = hs.CheckpointManager(self.folder, keep, signals=(), **policy)
        self.model.new_manager(keep, every, best)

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
        metric = self.rng.choice([None, self.rng.random(), self.rng.random()])
        expect(
            raises, lambda: self.manager.save(self.step, state, metric=metric, async_op=async_op)
        )
        self.model.failed = is_bad and not raises
        if not is_bad:
            self.model.save(self.step, self.version, metric)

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

    def restore_best(self):
        for best in self.model.ranking()[:1]:
            self.resume(best, self.manager.restore(step="best"))

    def resume(self, step, state):
        check_tensor(state["x"], np.arange(5) + self.model.restore(step))
        self.step = step

    def wait(self):
        self.settle(self.manager.wait)

    def settle(self, call):
        expect(self.model.failed, call)
        self.model.failed = False
        assert sorted(os.listdir(self.folder)) == sorted(self.model.versions())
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
    actions = [run.save, run.rewind, run.restore, run.restore_best, run.wait, run.new_manager]
    for action in run.rng.choices(actions, weights=[10, 2, 1, 1, 1, 1], k=60):
        action()
    run.restore()
    run.wait()
    for name, version in run.model.versions().items():
        check_tensor(hs.load(shared / name)["x"], np.arange(5) + version)
