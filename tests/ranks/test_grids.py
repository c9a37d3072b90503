"""What grid codes ask of layouts and tensors: owners, faces, probes and statistics."""

import random
import warnings

import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, P, R, check, check_tensor, grid, line, put, ranks, tensor

import hpcshard as hs

FACES = hs.Shard(0, extra=1)


def field(whole, layout):
    return tensor(oracle.part(whole, layout, RANK), layout, whole.dtype)


def any_layout(rng):
    shape = [rng.choice([1, 2, 5, 9]) for _ in range(rng.randint(1, 3))]
    if len(shape) > 1 and rng.random() < 0.3:
        return hs.Layout(shape, grid(), [hs.Shard(1, block=2), hs.Shard(0, block=1)])
    return oracle.random_layout(rng, shape, rng.choice([grid(), line()]))


@pytest.mark.parametrize("seed", range(12))
def test_the_owner_of_every_element(seed):
    layout = any_layout(random.Random(seed))
    expected = np.empty(layout.shape, int)
    for rank in reversed(layout.mesh.process_ids):
        expected[np.ix_(*oracle.indices(layout, rank))] = rank
    check(layout.owner(*map(put, np.indices(layout.shape, np.uint8, sparse=True))), expected)


@pytest.mark.once
def test_owners_are_ranks_of_the_job_and_indices_have_to_be_inside():
    layout = hs.Layout((4, 3), hs.ProcessMesh([[9, 7], [5, 3]]), [R, S0])
    assert layout.owner(3, 0) == 7 and layout.owner([], []).shape == (0,)
    for indices, error, message in (
        (([0, -1], 0), IndexError, "index -1 is outside axis 0"),
        ((0, [3]), IndexError, "axis 1, which has length 3"),
        (([0.5], [0]), TypeError, "integer indices"),
        ((np.zeros((5, 2), int),), TypeError, r"owner\(\*rows.T\)"),
    ):
        with pytest.raises(error, match=message):
            layout.owner(*indices)


def test_faces_line_up_with_cells_after_a_restart_on_any_rank_count(shared):
    faces = hs.fromfunction(lambda i: i * i, line(), [FACES], 9)
    cells = hs.zeros(8, line(), [S0], dtype=int)
    assert faces[:-1].layout == cells.layout
    hs.save(shared / "a.h5", {"faces": faces, "cells": cells})
    for count in range(1, SIZE + 1):
        state = hs.load(shared / "a.h5", line(count))
        check_tensor(state["faces"], np.arange(9) ** 2)
        if count > RANK:
            (one,), (other,) = state["faces"].box, state["cells"].box
            assert (one.start, one.stop) == (other.start, other.stop + (count - 1 == RANK))


@pytest.mark.once
def test_mistakes_with_extra():
    assert hs.Shard(0, extra=0) == S0
    with pytest.raises(ValueError, match="extra, or one of"):
        hs.Shard(0, extra=1, block=2)
    with pytest.raises(ValueError, match="need the same extra"):
        hs.Layout(9, grid(), [FACES, hs.Shard(0, extra=2)])


def test_constructors_take_a_layout():
    layout, whole = hs.Layout((5, 4), grid(), [FACES, S1]), np.zeros((5, 4), "float32")
    made = [
        hs.zeros(layout),
        0 * hs.random(layout, seed=1),
        hs.dtensor_from_local(put(oracle.part(whole, layout, RANK)), layout),
        hs.dtensor_from_fn(np.zeros, layout, dtype="float32"),
        hs.fromfunction(lambda i, j: (0 * i).astype("float32"), layout),
        hs.shard_tensor(whole, layout),
        hs.shard_tensor(None if RANK else whole, layout, src=0),
    ]
    for x in made:
        assert x.layout == layout == hs.empty(layout).layout
        check_tensor(x, whole)
    with pytest.raises(TypeError, match="such as dtype, by name"):
        hs.zeros(layout, float)
    with pytest.raises(ValueError, match=r"the shape is \(4, 5\)"):
        hs.shard_tensor(whole.T, layout)


@pytest.mark.parametrize("seed", range(16))
def test_integers_on_split_axes(seed):
    layout = any_layout(rng := random.Random(seed))
    whole = oracle.numbered(layout.shape)
    x = field(whole, layout)
    plain = not any(getattr(p, "sections", 0) or getattr(p, "block", 0) for p in layout.placements)
    others = [slice(None), *[slice(None, None, -1), slice(1, None)] * plain]
    key = tuple(rng.choice([rng.randrange(-n, n)] * 3 + others) for n in layout.shape)
    key = (None,) * (seed % 2) + key
    check_tensor(x[key], whole[key])
    x[key], whole[key] = -x[key] - 1, -whole[key] - 1
    check_tensor(x, whole)
    x[key] = whole[key] = 2 * whole[key]
    check_tensor(x, whole)
    last = tuple(n - 1 for n in layout.shape)
    x[last] += 5
    assert x[last].item() == whole[last] + 5


def test_a_probe_cannot_be_written_to():
    x = hs.zeros((4, 3), line(), [S0])
    for write in (lambda: x[1].__setitem__(0, 1), lambda: np.add(x[1], 1, out=x[1][::-1])):
        with pytest.raises(ValueError, match="read-only"):
            write()
    with pytest.raises(ValueError, match="read-only"):
        x[1] += 1
    with pytest.raises(ValueError, match="first call reshard"):
        x[1] = hs.zeros(3, line(), [S0])
    check_tensor(x, np.zeros((4, 3), "float32"))


@ranks(2)
def test_ranks_that_probe_other_elements_all_get_an_error():
    x = hs.zeros((4 * SIZE, 3), line(), [S0])
    for index, message in (1, "disagree"), (99, "out of range"), (1.0, "not float"):
        with pytest.raises(hs.RankError, match=message):
            x[index if RANK == LAST else 0, 0]


STATISTICS = np.var, np.std, np.linalg.norm, np.nansum, np.nanmean, np.nanmin, np.nanmax


def check_close(found, expected):
    assert found.dtype == expected.dtype and not any(p.is_partial() for p in found.placements)
    tolerance = 1e-5 if found.dtype.itemsize > 2 else 2e-3
    np.testing.assert_allclose(found.numpy(), expected, rtol=tolerance, strict=True)


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex64", "int8"])
def test_statistics(dtype):
    rng = random.Random(dtype)
    for function in STATISTICS[: 5 if "complex" in dtype else None] * 2:
        layout = any_layout(rng)
        whole = oracle.values(layout.shape, dtype, rng.randrange(99))
        if "nan" in function.__name__ and dtype != "int8":
            whole[np.random.default_rng(0).random(whole.shape) < 0.5] = np.nan
        options = {
            "axis": rng.choice([None, rng.randrange(whole.ndim)]),
            "keepdims": rng.random() < 0.5,
        }
        with warnings.catch_warnings(action="ignore"):
            expected = np.asarray(function(whole, **options))
        check_close(function(field(whole, layout), **options), expected)


def test_variances_of_large_values_of_narrow_floats_and_of_terms():
    whole = 1e9 + np.arange(12.0).reshape(4, 3)
    x = hs.shard_tensor(whole, grid(), [P, S0])
    check_close(x.var(ddof=1), np.asarray(whole.var(ddof=1)))
    check_close(x.std(0), whole.std(0))
    assert np.isnan(x[:0].var().item()) and np.isnan(x[:1].std(0, ddof=1).numpy()).all()
    halves = hs.shard_tensor(np.full(9, 300, "float16"), line(), [S0])
    assert np.linalg.norm(halves).item() == 900
    with pytest.raises(ValueError, match="ord is 2"):
        np.linalg.norm(x, 2)


def test_inner_products():
    a, b = (oracle.values((5, 4), "complex128", seed) for seed in (0, 1))
    x, y = hs.shard_tensor(a, grid(), [S0, S1]), hs.shard_tensor(b, grid(), [P, S0])
    for operands in (x, y), (x, b), (a, y):
        check_close(np.vdot(*operands), np.asarray(np.vdot(a, b)))
    check_close(np.vdot(x.real, y), np.asarray(np.vdot(a.real, b)))
    with pytest.raises(ValueError, match="one shape"):
        np.vdot(x, y.T)
    if SIZE > 1:
        with pytest.raises(ValueError, match="on one mesh"):
            np.vdot(x, hs.dtensor_from_local(None if RANK else put(b), line(1), [R]))


def test_a_tensor_without_rows_takes_the_files(shared):
    rows = hs.dtensor_from_local(put(np.full((2 * RANK + 1, 3), RANK, "float32")), line(), [S0])
    whole, manager = rows.numpy(), hs.CheckpointManager(shared, signals=())
    manager.save(1, {"x": rows, "pair": (rows, 7)})
    uneven = hs.dtensor_from_local(put(np.empty((0, 3), "float32")), grid(), [S0, S0])
    state = {"x": hs.empty((0, 0), line(max(LAST, 1)), [S0], dtype=float), "pair": (uneven, 0)}
    with pytest.raises((ValueError, hs.RankError), match="cast=True"):
        manager.restore(into=state)
    assert state["x"].shape == (0, 0)
    manager.restore(into=state, cast=True)
    check_tensor(state["x"], whole.astype(float))
    check_tensor(state["pair"][0], whole)
    assert (state["pair"][0].placements, state["pair"][1]) == ([S0, S0], 7)
    for other in rows[1:].copy() if SIZE > 1 else hs.zeros((2, 3), line(), [S0]), None:
        with pytest.raises(ValueError, match="give a tensor without rows"):
            manager.restore(into={"x": other}, keys=["x"])
