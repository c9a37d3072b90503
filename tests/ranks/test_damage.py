"""Damaged files and failing writes: the right data, or a CheckpointError on every rank."""

import contextlib
import os
import random
import resource
import signal

import h5py
import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, WORLD, check_tensor, line

import hpcshard as hs

pytestmark = pytest.mark.once

WHOLE = oracle.numbered((1200, 1000))


@contextlib.contextmanager
def alone():
    """Let rank 0 change files while the others wait."""
    WORLD.Barrier()
    yield RANK == 0
    WORLD.Barrier()


def flip(path, bit):
    with alone() as leads, open(path, "r+b") as file:
        if leads:
            byte = os.pread(file.fileno(), 1, bit // 8)[0]
            os.pwrite(file.fileno(), bytes([byte ^ 1 << bit % 8]), bit // 8)


def state(scale=1):
    return {"x": hs.shard_tensor(WHOLE * scale, line(), [S1])}


def test_a_flipped_bit_never_gives_wrong_data(shared, driver):
    whole, path = oracle.numbered((6, 5), "float32"), shared / "a.h5"
    x = hs.shard_tensor(whole, line(), [S0])
    hs.save(path, {"group": {"x": x}, "step": 12345, "plain": np.arange(3)})
    content, refused = path.read_bytes(), 0
    used = [8 * at + bit for at, byte in enumerate(content) for bit in range(8) if byte or bit == 3]
    for bit in random.Random(0).sample(used, 600 // SIZE):
        flip(path, bit)
        try:
            loaded = hs.load(path, driver=driver)
        except hs.CheckpointError:
            refused += 1
        else:
            check_tensor(loaded["group"]["x"], whole)
            assert loaded["group"]["x"].layout == x.layout
            assert (loaded["step"], loaded["plain"].tolist()) == (12345, [0, 1, 2])
        flip(path, bit)
    assert refused > 400 // SIZE and len(set(WORLD.allgather(refused))) == 1


def test_a_damaged_block_is_named_and_reaches_no_target(shared, driver):
    hs.save(path := shared / "a.h5", state())
    with h5py.File(path) as file:
        offset = file["x"].id.get_offset()
    flip(path, 8 * (offset + 8 * 1000 * 1100) + 62)
    with pytest.raises(hs.CheckpointError, match=r"a.h5': 'x'\[800:1200, 0:1000\] is damaged"):
        hs.load(path, driver=driver)
    target = state(0)
    with pytest.raises(hs.CheckpointError, match="checksum"):
        hs.load_into(path, target, driver=driver)
    assert target["x"].max().item() < WHOLE.size
    check_tensor(hs.load(path, index={"x": np.s_[:800]})["x"], WHOLE[:800])
    assert hs.load(path, verify=False)["x"].max().item() > 2**62


@pytest.mark.parametrize("size", [0, 5, 300, 5_000_000, -1])
def test_a_truncated_file(shared, size):
    hs.save(path := shared / "a.h5", state())
    with alone() as leads:
        if leads:
            os.truncate(path, size % path.stat().st_size)
    with pytest.raises(hs.CheckpointError, match="truncated|empty|damaged"):
        hs.load(path)


def test_a_truncation_is_named_as_the_cause(shared):
    hs.save(path := shared / "a.h5", state())
    with alone() as leads:
        if leads:
            os.truncate(path, 5_000_000)
    with pytest.raises(hs.CheckpointError, match="truncated"):
        hs.load(path)


def test_each_of_many_checksums_belongs_to_its_block(shared, driver):
    """Ranks read them some hundreds at a time."""
    arrays = [hs.shard_tensor(np.full(3, k), line(), [S0]) for k in range(1100)]
    hs.save(path := shared / "a.h5", arrays)
    with h5py.File(path) as file:
        offset = file["1030"].id.get_offset()
    for k, x in enumerate(hs.load(path, driver=driver)):
        check_tensor(x, np.full(3, k))
    flip(path, 8 * offset)
    with pytest.raises(hs.CheckpointError, match=r"'1030'\[0:3\] is damaged"):
        hs.load(path, driver=driver)


def test_paths_that_are_no_checkpoint(shared):
    with pytest.raises(hs.CheckpointError, match="nothing.h5': there is no such file"):
        hs.load(shared / "nothing.h5")
    with pytest.raises(hs.CheckpointError, match="no such file"):
        hs.read_metadata(shared / "nothing.h5")
    for path, message in ((shared, "it is a directory"), (os.devnull, "not a regular file")):
        with pytest.raises(hs.CheckpointError, match=message):
            hs.load(path)
        with pytest.raises(hs.CheckpointError, match=message):
            hs.save(path, {})


@pytest.mark.parametrize("count", [3, 300])
def test_a_checkpoint_that_was_edited(shared, count):
    hs.save(path := shared / "a.h5", {f"a{k}": np.full(500, k) for k in range(count)})
    with alone() as leads:
        if leads:
            with h5py.File(path, "r+") as file:
                file["new"] = np.full(500, -1)
                del file["a1"], file["a2"]
                file.move("new", "a1")
    assert hs.load(path, keys="a0")["a0"].max() == 0
    assert hs.load(path, keys="a1", verify=False)["a1"].max() == -1
    for key, message in (("a1", "checksum is wrong"), ("a2", "'a2' is damaged or missing")):
        with pytest.raises(hs.CheckpointError, match=message):
            hs.load(path, keys=key)


def test_a_later_format_version_is_refused(shared):
    hs.save(path := shared / "a.h5", {})
    with alone() as leads:
        if leads:
            with h5py.File(path, "r+") as file:
                file["_hpcshard"].attrs["version"] = 2
    with pytest.raises(hs.CheckpointError, match="format version 2.*upgrade"):
        hs.load(path)


@pytest.mark.parametrize("failing", [0, LAST])
def test_a_write_that_fails_on_one_rank(shared, driver, failing):
    """The kernel refuses that rank's writes past 64 KiB, as a full disk or a quota would."""
    hs.save(path := shared / "a.h5", state())
    large = hs.zeros((SIZE * 1024, 1024), line(), [S0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    if failing == RANK:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
    try:
        with pytest.raises(
            hs.CheckpointError, match=f"on rank {failing}" if LAST else "cannot save"
        ):
            hs.save(path, {"x": large}, driver=driver)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(shared) == ["a.h5"]
    check_tensor(hs.load(path)["x"], WHOLE)


def test_a_read_only_directory(shared):
    hs.save(path := shared / "a.h5", state())
    new = state(2)
    with alone() as leads:
        if leads:
            shared.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        with pytest.raises(hs.CheckpointError, match="Permission denied"):
            hs.save(path, new)
    finally:
        os.seteuid(user)
        with alone():
            shared.chmod(0o700)
    check_tensor(hs.load(path)["x"], WHOLE)
