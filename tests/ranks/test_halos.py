"""Halos with walls, of several fields, and in Programs, against numpy.pad."""

import random

import numpy as np
import oracle
import pytest
from job import (
    LAST,
    RANK,
    S0,
    S1,
    SIZE,
    R,
    check,
    check_tensor,
    get,
    grid,
    line,
    put,
    ranks,
    tensor,
)
from padding import one_box_each, padded_part, random_sides, with_own_walls

import hpcshard as hs


def field(whole, layout):
    return tensor(oracle.part(whole, layout, RANK), layout, whole.dtype)


def alike(ndim, width=1, boundary="periodic", fill=0):
    given = {"width": width, "boundary": boundary, "fill": fill}
    return {name: [(value, value)] * ndim for name, value in given.items()}


def inside(x, width, before=None):
    """Make a padded array, and a copy of a tensor that is its interior."""
    out = put(np.pad(get(x.local), width, constant_values=-1) if before is None else before)
    interior = out[tuple(slice(a, n - b) for n, (a, b) in zip(out.shape, width, strict=True))]
    interior[...] = x.local
    return hs.dtensor_from_local(interior, x.mesh, x.placements, shape=x.shape), out


@pytest.mark.parametrize("seed", range(10))
def test_any_sides_on_any_layout(seed):
    rng = random.Random(seed)
    whole = oracle.numbered([rng.choice([1, 2, 5, 9]) for _ in range(rng.randint(1, 3))])
    layout = one_box_each(rng, whole.shape, rng.choice([grid(), line()]))
    options = random_sides(rng, whole.ndim, (0, 1, 1, 2, 3)) | {"corners": seed % 3 > 0}
    x = field(whole, layout)
    check(hs.exchange_halo(x, **options), padded_part(whole, layout, RANK, **options))
    view, out = inside(x, options["width"], with_own_walls(layout, RANK, options["width"]))
    assert hs.exchange_halo(view, **options, out=out, async_op=True).wait() is out
    check(out, padded_part(whole, layout, RANK, **options, own_walls=True))


def test_large_faces_between_mirrors():
    whole, layout = oracle.numbered((9, 150, 160)), hs.Layout((9, 150, 160), line(), [S0])
    options = alike(3, 2, "reflect") | {"width": [(2, 1), (0, 2), (3, 1)]}
    expected = padded_part(whole, layout, RANK, **options)
    x = field(whole, layout)
    check(hs.exchange_halo(x, **options), expected)
    for out in (put(np.zeros(expected.shape[::-1], int)).T, np.zeros(expected.shape, ">i8")):
        hs.exchange_halo(x, **options, out=out)
        check(get(out).astype(int), expected)


@pytest.mark.parametrize("other", ["periodic", "symmetric"])
@pytest.mark.parametrize("wall", [0, 1])
def test_corners_get_the_wall_cells_that_other_ranks_have_set(wall, other):
    whole = oracle.numbered((9, 10))
    layout = hs.Layout(whole.shape, grid(), [S0, S1])
    x, out = inside(field(whole, layout), [(1, 1), (1, 1)])
    across, own = (out.T, x.local.T) if wall else (out, x.local)
    if x.box[wall].start == 0:
        across[0, 1:-1] = -own[0]
    if x.box[wall].stop == whole.shape[wall]:
        across[-1, 1:-1] = -own[-1]
    hs.exchange_halo(x, 1, boundary=["none", other][:: (-1) ** wall], out=out)
    walled = np.concatenate([-whole.take([0], wall), whole, -whole.take([-1], wall)], wall)
    expected = np.pad(walled, [(0, 0), (1, 1)][:: (-1) ** wall], other.replace("periodic", "wrap"))
    check(out, expected[tuple(slice(s.start, s.stop + 2) for s in x.box)])


@pytest.mark.once
def test_a_fill_may_be_given_for_more_sides_than_take_it():
    x, walls = hs.zeros((2, 2), line(), [R], dtype=float), ["constant", "periodic"]
    for fill in 3, [3, 3.0], [3, 0], [(3, 3), None], np.nan, [float("nan"), float("nan")]:
        value = fill[0] if isinstance(fill, list) else fill
        expected = np.pad(np.zeros((2, 4)), [(1, 1), (0, 0)], constant_values=value)
        check(hs.exchange_halo(x, 1, boundary=walls, fill=fill), expected)


@pytest.mark.parametrize("dtype", ["bool", "complex64", "bfloat16", "float8_e5m2"])
def test_other_dtypes(dtype):
    whole, layout = oracle.values((5, 3), dtype), hs.Layout((5, 3), line(), [S0])
    options = alike(2, 2, fill=1) | {"boundary": [("constant", "reflect"), ("symmetric", "none")]}
    expected = padded_part(whole, layout, RANK, **options)
    check(hs.exchange_halo(field(whole, layout), **options), expected)


@pytest.mark.once
def test_the_sign_of_a_zero_and_a_pair_for_the_only_axis():
    x = hs.zeros(2 * SIZE, line(), [R], dtype=float)
    for fill in (0.0, -0.0, [0.0, -0.0], [-0.0, 0.0]):
        padded = get(hs.exchange_halo(x, (1, 2), boundary="constant", fill=fill))
        assert len(padded) == 2 * SIZE + 3
        assert (np.signbit(padded[[0, -1]]) == np.signbit(fill)).all()


def test_fields_of_a_staggered_grid():
    wholes = {"h": oracle.numbered((7, 6), "float64"), "u": oracle.numbered((8, 6), "int16")}
    layouts = {key: hs.Layout(whole.shape, grid(), [S0, S1]) for key, whole in wholes.items()}
    keys = sorted(wholes, reverse=RANK % 2)
    fields = {key: field(wholes[key], layouts[key]) for key in keys}
    boundary = {"h": "symmetric", "u": "constant"}
    out = hs.exchange_halo(fields, 2, boundary=boundary, fill=5)
    assert list(out) == keys
    for step in range(2):
        for key, whole in wholes.items():
            options = alike(2, 2, boundary[key], 5 + step)
            check(out[key], padded_part(whole + step, layouts[key], RANK, **options))
            fields[key] += 1
        task = hs.exchange_halo(fields, 2, boundary=boundary, fill=6, out=out, async_op=True)
        assert task.wait()["u"] is out["u"]


@ranks(2)
def test_fields_share_their_messages():
    fields = {key: hs.zeros((4 * SIZE, 5), line(), [S0], dtype=float) for key in "uvw"}
    with hs.trace() as calls:
        hs.exchange_halo(fields, 1)
    assert [(call.name, call.bytes_sent) for call in calls] == [("exchange_halo", 3 * 2 * 5 * 8)]


@ranks(2)
def test_ranks_outside_the_mesh_get_none():
    layout, program = hs.Layout((3,), line(1), [S0]), hs.Program()
    x, expected = field(np.arange(3), layout), None if RANK else [2, 0, 1, 2, 0]
    check(hs.exchange_halo({"x": x}, 1, async_op=True).wait()["x"], expected)
    program.output("padded", hs.exchange_halo(program.input("x", layout, "int64"), 1))
    check(program.run({"x": x})["padded"], expected)
    assert hs.exchange_halo({}, 1) == {}


def test_halos_in_a_program():
    rows, columns = (hs.Layout((7, 6), line(), [p]) for p in (S0, S1))
    program, walls = hs.Program(), alike(2, 1, "reflect") | {"corners": False}
    u, padded = program.input("u", rows, "int64"), program.input("padded", (-1, 8), "int64")
    assert hs.exchange_halo(u, 1, out=padded) is padded
    both = hs.exchange_halo({"u": u, "t": hs.reshard(u, columns)}, **walls)
    for name, value in both.items():
        program.output(name, value)
    assert "padded = exchange_halo(u, width=(1, 1), boundary=(periodic, periodic))" in str(program)
    for run in range(2):
        whole = oracle.numbered((7, 6)) + run
        x, out = inside(field(whole, rows), [(1, 1)] * 2)
        found = program.run({"u": x, "padded": out})
        check(out, padded_part(whole, rows, RANK, **alike(2)))
        check(found["u"], padded_part(whole, rows, RANK, **walls))
        check(found["t"], padded_part(whole, columns, RANK, **walls))
        check_tensor(x, whole)
    with pytest.raises(ValueError, match=r"out is padded: int64 \(1, 8\), but must be"):
        program.run({"u": x, "padded": put(np.zeros((1, 8), int))})


def mistakes():
    x = hs.zeros((4 * SIZE, 4), line(), [S0], dtype=int)
    out = put(np.zeros((6, 6), int))
    shifted = hs.dtensor_from_local(out[:4, :4], line(), [S0], shape=x.shape)
    fields, twos = {"u": x, "v": x}, {"u": 2, "v": 2}
    sections = hs.zeros(4, line(), [hs.Shard(0, sections=(2, 2))])
    return {
        r"axis 1 must be one value or a pair": (x, {"width": [1, (1, 2, 3)]}),
        "boundary must be one of": (x, {"boundary": ["edge", ("edge", "wall")]}),
        "fill must be one int64 value": (x, {"boundary": "constant", "fill": [0, (1, "hot")]}),
        "fill=100 is given for a 'periodic' boundary": (x, {"fill": 100}),
        "fill=7 is given for a 'edge'": (x, {"boundary": ["constant", "edge"], "fill": [5, 7]}),
        "fill=nan is given": (fields, {"boundary": "none", "fill": np.nan}),
        "fill=2 is given": (fields, {"boundary": {"u": "constant", "v": "edge"}, "fill": twos}),
        "fill must be one float16": (x.astype("float16"), {"boundary": "constant", "fill": 1e6}),
        "is too large": (x, {"width": 10**30}),
        "corners must be True or False": (x, {"corners": "no"}),
        "dicts only if x is a dict": (x, {"width": {"u": 1}}),
        "x is not its interior": (shifted, {"out": out}),
        "gives a rank several": (sections, {}),
        "axis 0 is empty": (hs.zeros(0, line(), [S0]), {"boundary": "reflect"}),
        "out must be one too": (fields, {"out": out}),
        "out needs the keys of x": (fields, {"out": {"u": out}}),
        r"out\['v'\] shares memory with out\['u'\]": (fields, {"out": {"u": out, "v": out}}),
        r"x\['v'\] must be a DistTensor": ({"u": x, "v": out}, {}),
    }


@pytest.mark.once
def test_a_mistake_on_one_rank_is_an_error_on_all():
    good = hs.zeros(8, line(), [S0])
    for message, (x, options) in mistakes().items():
        with pytest.raises((TypeError, ValueError, hs.RankError), match=message):
            if RANK == LAST:
                hs.exchange_halo(x, **{"width": 1} | options)
            else:
                hs.exchange_halo(good, 1)


@ranks(2)
@pytest.mark.once
def test_ranks_have_to_agree():
    x, odd = hs.zeros(8, line(), [S0]), RANK == LAST
    for fact, fields, options in (
        ("corners", x, {"corners": odd}),
        ("boundary", x, {"boundary": [("edge", "edge" if odd else "reflect")]}),
        (r"fill of x\['u'\]", {"u": x}, {"boundary": "constant", "fill": odd}),
        ("fields", {"v" if odd else "u": x}, {}),
    ):
        with pytest.raises(hs.RankError, match=f"disagree on {fact}"):
            hs.exchange_halo(fields, 1, **options)
    with pytest.raises((ValueError, hs.RankError), match="need the same ranks"):
        hs.exchange_halo({"u": x, "v": hs.zeros(8, line(1), [S0])}, 1)
