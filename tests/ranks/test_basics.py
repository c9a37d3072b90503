"""What a DistTensor does without communication, against NumPy on the whole array."""

import copy
import itertools
import random

import numpy as np
import oracle
import pytest
from job import RANK, S0, S1, SIZE, P, R, check, check_tensor, get, grid, line, put, ranks

import hpcshard as hs


def value(x):
    return get(hs.unshard_dtensor(x), x.dtype)


def random_tensor(rng, whole, op=None):
    layout = oracle.random_layout(rng, whole.shape, grid(), op)
    layout = oracle.in_blocks(rng, layout) if rng.random() < 0.3 else layout
    return hs.shard_tensor(whole, grid(), layout.placements)


def terms(whole, op="sum"):
    """A Partial tensor whose every rank holds ``whole``."""
    return hs.dtensor_from_local(put(whole), line(), [hs.Partial(op)], shape=whole.shape)


def random_key(rng, x):
    """Any key that takes all of an axis of which a rank holds several ranges."""
    key = []
    for axis, length in enumerate(x.shape):
        shards = [p for p in x.placements if isinstance(p, hs.Shard) and p.dim == axis]
        ends = [rng.choice([None, rng.randint(-length - 1, length + 1)]) for _ in "ab"]
        if any(p.sections or p.block for p in shards):
            key.append(slice(None))
        elif shards or rng.random() < 0.6:
            key.append(slice(*ends, rng.choice([None, None, 2, 3, -1, -2])))
        else:
            key.append(np.int32(rng.randrange(-length, length)))
    key.insert(rng.randint(0, len(key)), None)
    return (..., *key) if rng.random() < 0.5 else tuple(key)


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.once) for k in (1, 2, 3))])
def test_indexing_gives_views_and_assignment_writes_through_them(seed):
    rng = random.Random(seed)
    for _ in range(25):
        whole = oracle.numbered((7, 2, 9))
        x = random_tensor(rng, whole)
        key = random_key(rng, x)
        view = x[key]
        check(value(view), whole[key])
        inner = random_key(rng, view) if view.size else ...
        check(value(view[inner]), whole[key][inner])
        whole[key] += 1000
        x[key] += 1000
        check_tensor(x, whole)
        whole[key] = x[key] = -np.arange(view.shape[-1])
        check_tensor(x, whole)


def test_a_slice_is_a_tensor_like_any_other():
    whole = oracle.numbered((4 * SIZE, 3), "float32")
    x = hs.shard_tensor(whole, line(), [S0])
    for key in (np.s_[1:-1], np.s_[::-3, 1], np.s_[5:2], np.s_[-1:, ::-1], np.s_[:: 10**30]):
        check(value(x[key]), whole[key])
        check(value(x[key].sum(axis=0)), whole[key].sum(axis=0))
    assert x[::2].placements == x[:, 0].placements == [S0] and x[None].placements == [S1]
    assert x[::-1][::-1].layout == x.layout
    assert [column.shape for column in x.T] == [(len(x),)] * 3
    check(value(terms(whole)[1:, 2]), SIZE * whole[1:, 2])


def test_slices_of_sections():
    whole = oracle.numbered((2, 6 * SIZE))
    x = hs.shard_tensor(whole, line(), [hs.Shard(1, sections=[4 * SIZE, SIZE, SIZE])])
    assert x[:, : 4 * SIZE].placements == [S1]
    for part in (np.s_[1:3], np.s_[4 * SIZE :], np.s_[2::-1]):
        check_tensor(x[:, part], whole[:, part])
    with pytest.raises(ValueError, match=r"within one section.*0:\d+:2; first call reshard"):
        x[:, ::2]


@pytest.mark.parametrize(
    "shard",
    [hs.Shard(0, block=2), hs.Shard(0, unit=3), hs.Shard(0, sections=[6, 0, 2, 3], unit=2)],
    ids=str,
)
def test_any_slice_of_blocks_units_and_sections_is_right_or_refused(shard):
    whole = oracle.numbered((11,))
    x, refused = hs.shard_tensor(whole, line(), [shard]), set()
    for key in itertools.product([0, 1, 4, 6, 8], [None, 0, 5, 8], [1, 2, -1]):
        try:
            view = x[slice(*key)]
        except ValueError as error:
            assert "first call reshard(x, x.mesh, [Replicate()])" in str(error)
            refused.add(key)
        else:
            check_tensor(view, whole[slice(*key)])
    assert not refused if shard == hs.Shard(0, unit=3) else (0, 8, 1) not in refused


@pytest.mark.parametrize("options", [{"block": 2}, {"unit": 4}], ids=str)
def test_computing_on_blocks_and_units(options):
    a, b = oracle.values((9, 13), "float64"), oracle.values((13, 9), "float64", 1)
    placements = [hs.Shard(0, **options), hs.Shard(1, **options)]
    x, y = hs.shard_tensor(a, grid(), placements), hs.shard_tensor(b, grid(), placements)
    check_tensor(np.where(x > 0, x * a[0], b.T), np.where(a > 0, a * a[0], b.T))
    check_tensor(x - x.max(axis=0), a - a.max(axis=0))
    check_tensor(x.T.sum(axis=0), a.T.sum(axis=0))
    check_tensor(hs.shard_op(lambda part: 2 * part, grid())(x), 2 * a)
    check(value(x @ y), a @ b)
    check(value(x @ x.T), a @ a.T)
    if SIZE > 1:
        with pytest.raises(ValueError, match="never communicates"):
            x + hs.shard_tensor(a, grid(), [hs.Shard(0, block=1), hs.Shard(1, block=1)])


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (4, IndexError, "out of range for axis 0 of length 4"),
        (np.s_[:, 3], IndexError, "out of range for axis 1 of length 3"),
        (np.s_[:, :, :], IndexError, r"3 indices are too many for a tensor of shape \(4, 3\)"),
        (np.s_[..., ...], IndexError, "at most one ellipsis"),
        (np.s_[:, [0, 1]], TypeError, "not list"),
        (np.s_[:, True], TypeError, "not bool"),
        (np.ones((4, 3), bool), TypeError, "for a mask use np.where"),
        (np.s_[::0], ValueError, "step cannot be zero"),
        (np.s_[1.5:], TypeError, "must be integers"),
    ],
)
@pytest.mark.once
def test_bad_keys(key, error, message):
    with pytest.raises(error, match=message):
        hs.zeros((4, 3), line(), [S0])[key]


def test_assignment():
    whole = oracle.numbered((5, 4), "float32")
    x = hs.shard_tensor(whole, line(), [S0])
    for array in (whole, x):
        array[:, 1:] = array[:, :-1]
        array[:, 0] = array[:, 3].astype("int8")
        array[:1] = 0.5
        array[:, 2] = np.arange(5)[None]
    check_tensor(x, whole)
    pending = terms(whole)
    pending[1:] = whole[0]
    pending[0] = terms(whole)[2]
    check(value(pending), np.stack([SIZE * whole[2], *[whole[0]] * 4]))
    for wrong, message in (
        (np.ones(5), r"shape \(5,\) does not broadcast to \(5, 4\)"),
        (hs.zeros((5, 4), line(), [S1]), "assignment never communicates"),
        (pending, "wrong value"),
    ):
        with pytest.raises(ValueError, match=message):
            x[...] = wrong
    check_tensor(x, whole)


@pytest.mark.parametrize("dtype", ["complex64", "int16", "bool", *oracle.EXTENDED])
def test_copies_components_and_likes(dtype):
    whole = oracle.values((5, 3), dtype)
    x = random_tensor(random.Random(dtype), whole)
    assert (x.size, x.nbytes, np.size(x), np.shape(x)) == (15, whole.nbytes, 15, (5, 3))
    for make in (
        np.real,
        np.imag,
        np.copy,
        np.zeros_like,
        copy.deepcopy,
        lambda a: np.ones_like(a, dtype="float16"),
        lambda a: np.full_like(a, 2),
        lambda a: np.full_like(a, np.arange(3.0), "float64"),
    ):
        made = make(x)
        assert (made.layout, made.device) == (x.layout, x.device)
        check_tensor(made, make(whole))
    assert np.empty_like(x, "int8").dtype == "int8"
    x.copy()[...] = 1
    check_tensor(x, whole)
    x.real = whole.real = 1
    if dtype == "complex64":
        x.imag *= 2
        whole.imag *= 2
    check_tensor(x, whole)


def test_fortran_order_is_kept_and_can_be_asked_for():
    whole = oracle.numbered((3 * SIZE, 2))
    x = hs.shard_tensor(whole, line(), [S0]).copy("F")
    check_tensor(x, whole)
    for fortran in (x, np.copy(x), np.zeros_like(x), np.ones_like(x.copy(), order="F")):
        assert fortran.local.T.flags.c_contiguous and fortran.layout == x.layout
    assert x.copy().local.flags.c_contiguous


@pytest.mark.parametrize("op", ["sum", "prod", "avg"])
def test_the_basics_give_the_value_of_a_partial_tensor(op):
    whole = oracle.values((4,), "complex128")
    x, total = terms(whole, op), oracle.combine([whole] * SIZE, op)
    check(value(x.copy()), total)
    check(value(np.full_like(x, 3)), np.full_like(total, 3))
    check(value(np.zeros_like(x)), np.zeros_like(total))
    if op == "prod":
        with pytest.raises(ValueError, match="imag of the terms"):
            np.imag(x)
    else:
        check(value(x.imag), total.imag)
    with pytest.raises(ValueError, match="where of the terms"):
        np.where(whole.real > 0, x, 1)


@pytest.mark.parametrize("dtype", ["float32", "int8", "bfloat16"])
def test_where(dtype):
    a, b = oracle.values((5, 3), dtype), oracle.values((3,), dtype, 1)
    mask = oracle.values((5, 3), "bool", 2)
    x = random_tensor(random.Random(dtype), a)
    chosen = hs.shard_tensor(mask, grid(), x.placements)
    check_tensor(np.where(chosen, x, b), np.where(mask, a, b))
    check_tensor(np.where(put(mask), 0, x), np.where(mask, 0, a))
    check_tensor(np.where(chosen, 1.5, -1), np.where(mask, 1.5, -1))
    check_tensor(np.where(True, x, b), a)


def test_a_0_d_tensor_formats_as_its_value():
    whole = np.array([0.1, 0.25, 3], "float32")
    x = hs.shard_tensor(whole, line(), [S0])
    ours, theirs = x.min(), np.asarray(whole.min())
    assert f"{ours:8.3e} {ours} {ours!s}" == f"{theirs:8.3e} {theirs} {theirs!s}"
    assert f"{(x > 0.2).sum():03d} {x.astype('bfloat16').max():.2f}" == "002 3.00"
    assert f"{x}" == str(x) == repr(x)
    with pytest.raises(TypeError, match=r"only a 0-d tensor takes a format such as '\.2f'"):
        format(x, ".2f")


@pytest.mark.once
def test_other_functions_of_numpy_work_by_the_methods_or_say_what_to_do():
    whole = oracle.numbered((4, 3, 2))
    x = hs.shard_tensor(whole, line(), [S0])
    check_tensor(np.moveaxis(x, 0, -1), np.moveaxis(whole, 0, -1))
    assert np.result_type(x, 1.0) == "float64" and not np.iscomplexobj(x)
    for call, message in (
        (lambda: np.concatenate([x, x]), "unshard_dtensor"),
        (lambda: np.array_equal(x, x), r"use \(x == y\).all"),
        (lambda: np.where(x), "a condition and two values"),
        (lambda: np.zeros_like(x, shape=3), "hpcshard.zeros"),
        (lambda: np.ones(3, like=x), "no implementation"),
        (lambda: len(x.sum()), "no length"),
    ):
        with pytest.raises(TypeError, match=message):
            call()


@ranks(2)
def test_a_term_is_not_printed_as_the_value():
    x = hs.zeros((), line(), [P])
    assert str(x) == repr(x)
    with pytest.raises(ValueError, match="needs the value on every rank"):
        format(x, "f")


@ranks(2)
@pytest.mark.parametrize("shape", [None, (4, 3)])
def test_ranks_outside_the_mesh_follow_along(shape):
    whole = oracle.values((4, 3), "complex64")
    x = hs.dtensor_from_local(put(whole) if shape or not RANK else None, line(1), [S0], shape=shape)
    y = np.where(x.real > 0, x.copy(), np.ones_like(x))[1:, 0].imag
    y[:1] = 7
    expected = np.where(whole.real > 0, whole, 1)[1:, 0].imag
    expected[:1] = 7
    assert (y.local is None) == (RANK > 0) and str(y) == repr(y)
    check_tensor(hs.reshard(y, line(), [R]), expected)


def test_an_array_for_one_ranks_part_is_pointed_to_local():
    with pytest.raises(ValueError, match=r"broadcast.*x\.local"):
        hs.zeros((8, 4), line(), [S0]) * np.ones((3, 1))
