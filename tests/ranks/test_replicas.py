"""Replicas that differ: a file never drops one unasked, and ``first`` stores the first rank's."""

import os
import re
import signal
import tracemalloc

import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, SIZE, WORLD, P, R, check, check_tensor, line, put, ranks

import hpcshard as hs

pytestmark = ranks(2)
MODES = pytest.mark.parametrize("async_op", [False, True])
LARGE = 1_200_003  # float32s, which are compared while they are written


def replicated(local, mesh=None):
    return hs.dtensor_from_local(put(local), mesh or line(), [R])


def two_replicas():
    """Ranks in pairs along "copy"; of an odd count, the last is left out."""
    return hs.ProcessMesh(np.arange(SIZE // 2 * 2).reshape(-1, 2), ["part", "copy"])


def listing(folder):
    WORLD.Barrier()
    names = sorted(path.name for path in folder.rglob("*") if path.is_file())
    WORLD.Barrier()
    return names


def advised(error):
    return re.findall(r"'(.*?)'", re.search(r"first=\[(.*?)\]", str(error.value))[1])


@MODES
@pytest.mark.parametrize("length", [100, LARGE])
def test_every_call_refuses_them_and_leaves_the_old_file(shared, async_op, length):
    values = np.zeros(length, "float32")
    values[-1] = RANK == LAST
    state = {"same": replicated(np.ones(3)), "x": replicated(values)}
    hs.save(shared / "a.h5", {"step": 1})
    manager = hs.CheckpointManager(shared, signals=())
    for call in (
        lambda: hs.save(shared / "a.h5", state, async_op=async_op),
        lambda: hs.save(shared / "a.safetensors", {"x": put(values)}, async_op=async_op),
        lambda: hs.export(shared / "a.nc", state, async_op=async_op),
        lambda: hs.Series(shared / "series").append(0, state, async_op=async_op),
        lambda: manager.save(1, state, async_op=async_op),
    ):
        message = rf"'x'.*replicas differ: the values on rank {LAST} .*first=\['x'\]"
        with pytest.raises(hs.RankError, match=message):
            call().wait()
    assert listing(shared) == ["a.h5"] and hs.load(shared / "a.h5") == {"step": 1}


@pytest.mark.parametrize("placement", [S0, P])
def test_each_part_and_each_term_is_compared_with_its_own_replicas(shared, placement):
    mesh, parts = two_replicas(), SIZE // 2

    def save(value, **options):
        x = hs.zeros(2 * parts, mesh, [placement], dtype="int64")
        if x.local is not None:
            x.local[...] = value
        hs.save(shared / "a.h5", {"x": x}, **options)
        return hs.load(shared / "a.h5", line(), [R])["x"]

    firsts = 2 * np.arange(parts)
    expected = np.repeat(firsts, 2) if placement == S0 else np.full(2 * parts, firsts.sum())
    check_tensor(save(RANK // 2 * 2), expected)
    with pytest.raises(hs.RankError, match="Shard, not Replicate, along 'copy'"):
        save(RANK)
    check_tensor(save(RANK, first="x"), expected)
    stored = hs.read_metadata(shared / "a.h5")["x"].layout
    assert stored == hs.Layout((2 * parts,), mesh, [S0] if placement == S0 else [])


@pytest.mark.parametrize("shape", [(), (0, 3), (4, 4), (3, 701, 701)])
def test_equal_values_pass_in_any_strides_and_byte_order(shared, shape):
    whole = oracle.numbered(shape, "float32")
    whole[whole == 1] = np.nan
    forms = [
        whole,
        np.array(whole, order="F"),
        whole.astype(">f4"),
        np.stack([whole, whole + 1], -1)[..., 0],
        np.flip(np.flip(whole).copy()) if shape else whole,
    ]
    state = {k: forms[(k + RANK) % len(forms)] for k in range(len(forms))}
    hs.save(shared / "a.h5", state | {"all": forms[1], "narrow": whole.astype("bfloat16")})
    for array in hs.load(shared / "a.h5", keys="[0-9]").values():
        check(array, whole)


def test_the_same_bytes_in_another_order_and_other_bits_differ(shared):
    square = oracle.numbered((4, 4))
    for ours, theirs in [(square, square.T), (square, square[::-1]), (np.zeros(1), -np.zeros(1))]:
        with pytest.raises(hs.RankError, match="replicas differ"):
            hs.save(shared / "a.h5", [theirs if RANK == LAST else ours])


@MODES
def test_first_takes_the_first_rank_of_the_group_or_of_the_tensors_mesh(shared, async_op):
    backwards = hs.ProcessMesh(range(LAST, -1, -1))

    def state(rank):
        return {
            "value": rank if rank else "none",
            "text": str(rank) * 100_000,
            "scalar": np.float32(rank),
            "list": [[rank]] * (rank + 1),
            "kind": {"a": rank} if rank else (1, 2),
            "array": np.full(rank + 1, rank, "int8" if rank else "float64"),
            "large": np.full(LARGE, rank, "float32"),
        }

    tensors = {"x": replicated([RANK], backwards), f"stage{RANK}": put([RANK])}
    for group, first in [(None, 0), (backwards, LAST)]:
        given = {"own": state(RANK) | tensors, "step": 3}
        hs.save(shared / "a.h5", given, first={"own"}, group=group, async_op=async_op).wait()
        found = hs.load(shared / "a.h5")["own"]
        check_tensor(found.pop("x"), [LAST])
        for rank in range(SIZE):
            check(found.pop(f"stage{rank}"), [rank])
        np.testing.assert_equal(found, state(first))


def test_the_error_names_patterns_that_cover_just_what_differs(shared):
    state = {f"{k}.{name}": np.full(2, RANK) for k in range(40) for name in ("mean", "var")}
    state |= {"a.bias": np.full(2, RANK), "b.bias": np.ones(2), "seed": RANK}
    with pytest.raises(hs.RankError, match="'seed'") as earlier:
        hs.save(shared / "a.h5", state)
    with pytest.raises(hs.RankError, match="80 more items differ") as error:
        hs.save(shared / "a.h5", state, first=advised(earlier))
    assert advised(error) == ["seed", "*.mean", "*.var", "a.bias"]
    hs.save(shared / "a.h5", state, first=[*advised(error), "*.unused"])
    check(hs.load(shared / "a.h5")["39.var"], [0, 0])


def test_bad_patterns(shared):
    with pytest.raises(TypeError, match="first takes patterns"):
        hs.save(shared / "a.h5", {}, first=True)
    with pytest.raises(hs.RankError, match="disagree on first"):
        hs.save(shared / "a.h5", {"x": RANK}, first="x" if RANK else ())
    assert listing(shared) == []


@MODES
def test_a_jobs_last_checkpoint_is_written_before_the_error(shared, async_op):
    whole = oracle.numbered((LARGE,), "float32")
    state = {"x": replicated(whole + RANK), "same": replicated(whole), "seed": RANK, "n": RANK}
    with hs.CheckpointManager(shared, keep=1, signals=[signal.SIGUSR2]) as manager:
        manager.save(1, state, first="*", async_op=async_op)
        if RANK == LAST:
            os.kill(os.getpid(), signal.SIGUSR2)
        assert manager.should_stop()
        with pytest.raises(hs.RankError, match="1 more item.*has been written all the same"):
            manager.save(2, state, first="n", async_op=async_op).wait()
        assert listing(shared) == [manager.path(1).name, manager.path(2).name]
        found = manager.restore()
        manager.save(3, state, first="*", async_op=async_op).wait()
        assert listing(shared) == [manager.path(3).name]
    check_tensor(found["x"], whole)
    check_tensor(found["same"], whole)
    assert (found["seed"], found["n"]) == (0, 0)


@pytest.mark.once
def test_comparing_copies_no_array_and_moves_none(shared):
    padded = np.ones((2002, 4098), "float32")
    state = {"x": hs.dtensor_from_local(padded[1:-1, 1:-1], line(), [R]), "y": padded.T}
    tracemalloc.start()
    with hs.trace() as trace:
        hs.save(shared / "a.h5", state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < padded.nbytes / 4
    assert [(call.name, call.bytes_sent) for call in trace] == [("save", 0)]


@MODES
def test_a_gpu_downloads_its_replicas_once_for_the_comparison(emulator, shared, async_op):
    if emulator is None:
        pytest.skip("only the emulator counts the bytes")

    def downloaded(placement):
        x = hs.zeros((SIZE, 1 << 20), line(), [placement], dtype="float32")
        emulator.counts.clear()
        hs.save(shared / "a.h5", {"x": x}, async_op=async_op).wait()
        return WORLD.allreduce(emulator.counts.to_host) / (SIZE << 22)

    assert downloaded(S0) == 1
    assert downloaded(R) == (SIZE if async_op else SIZE + 1)
