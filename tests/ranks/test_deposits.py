"""reduce_halo, against the definition of the adjoint, and odd walls."""

import random

import numpy as np
import pytest
from job import LAST, RANK, S0, S1, SIZE, P, R, check, check_tensor, get, grid, line, put, ranks
from padding import deposits, one_box_each, random_sides, summed_part

import hpcshard as hs

ONE = [(1, 1)]


@pytest.mark.parametrize("seed", range(8))
def test_any_sides_on_any_layout(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 5, 9]) for _ in range(rng.randint(1, 3))]
    layout = one_box_each(rng, shape, rng.choice([grid(), line()]))
    options = random_sides(rng, len(shape), (0, 1, 1, 2)) | {"corners": seed % 3 > 0}
    del options["fill"]
    given, expected = deposits(layout, RANK, options["width"]), summed_part(layout, RANK, **options)
    padded, out = put(given), hs.empty(layout, dtype=int)
    assert hs.reduce_halo(padded, **options, out=out, async_op=True).wait() is out
    check(out.local, expected)
    check(padded, given)
    inner = [slice(a, n - b) for n, (a, b) in zip(padded.shape, options["width"], strict=True)]
    view = hs.dtensor_from_local(padded[tuple(inner)], layout)
    for _ in range(3):
        padded[...] = put(given)
        assert hs.reduce_halo(padded, **options, out=view) is view
        check(view.local, expected)


def test_large_halos_in_several_rounds_and_in_fortran_order():
    layout, width = hs.Layout((2 * SIZE, 200, 190), line(), [S0]), [(2, 2)] * 3
    boundary = [("antireflect", "symmetric"), ("periodic",) * 2, ("edge", "antisymmetric")]
    given, expected = deposits(layout, RANK, width), summed_part(layout, RANK, width, boundary)
    for padded, order in (put(given), "C"), (put(given.T).T, "F"):
        out = hs.empty(layout, dtype=int).copy(order)
        check(hs.reduce_halo(padded, 2, boundary=boundary, out=out).local, expected)


def test_the_order_of_the_terms_is_fixed():
    """The interior first; then in one axis the low halo, and the high one."""
    out = hs.empty(1, line(), [R], dtype="float32")
    hs.reduce_halo(put(np.float32([1, 1e8, -1e8])), 1, out=out)
    check(out.local, np.float32([0]))
    hs.reduce_halo(put(np.float32([-1e8, 1e8, 1])), 1, out=out)
    check(out.local, np.float32([1]))


def test_fields_share_messages_and_may_be_recorded():
    layouts = {"a": hs.Layout((7, 5), grid(), [S0, S1]), "b": hs.Layout(9, grid(), [S0, S0])}
    padded = {k: put(deposits(to, RANK, ONE * len(to.shape))) for k, to in layouts.items()}
    out = {k: hs.zeros(layout, dtype=int) for k, layout in layouts.items()}
    with hs.trace() as calls:
        assert hs.reduce_halo(padded, 1, out=out).keys() == out.keys()
    assert len(calls) == 1
    for key, layout in layouts.items():
        ndim = len(layout.shape)
        check(out[key].local, summed_part(layout, RANK, ONE * ndim, [("periodic",) * 2] * ndim))
    program = hs.Program()
    recorded = program.input("padded", (-1,), int), program.input("out", layouts["b"], int)
    assert hs.reduce_halo(recorded[0], 1, out=recorded[1]) is recorded[1]
    assert "out = reduce_halo(padded, width=(1), boundary=(periodic))" in str(program)
    program.run({"padded": padded["b"], "out": (again := np.zeros_like(out["b"]))})
    check(again.local, get(out["b"].local))


def test_ranks_that_deposit_on_the_same_cells_hold_terms():
    layout = hs.Layout(6, grid(), [P, S0])
    out = hs.reduce_halo(
        put(np.ones(layout.local_shape(RANK)[0] + 2)), 1, out=hs.empty(layout, dtype=float)
    )
    assert out.sum().item() == grid().shape[0] * (6 + 2 * grid().shape[1])


@pytest.mark.parametrize("dtype", ["float32", "complex128", "bfloat16"])
def test_odd_walls_hold_their_value(dtype):
    x = hs.shard_tensor(np.array([3, 4, 6, 9], dtype), line(), [S0])
    for boundary, whole in (
        ("antisymmetric", [-1, 0, 3, 4, 6, 9, 1, 4]),
        ("antireflect", [-3, -1, 3, 4, 6, 9, 4, 6]),
    ):
        padded = hs.exchange_halo(x, 2, boundary=boundary, fill=(1.5, 5))
        check(padded, np.array(whole, dtype)[x.box[0].start : x.box[0].stop + 4])


@ranks(2)
@pytest.mark.once
def test_a_mistake_on_one_rank_is_an_error_on_all():
    out, padded = hs.zeros(4 * SIZE, line(), [S0], dtype=float), put(np.ones(6))
    shifted = hs.dtensor_from_local(padded[:4], out.layout)
    for mistake, message in (
        (lambda: hs.reduce_halo(padded, 2, out=out), r"padded is float64 \(6,\), but must be"),
        (lambda: hs.reduce_halo(None, 1, out=out), "padded must be an array"),
        (lambda: hs.reduce_halo(padded, 1, out={"a": out}), "padded must be one too"),
        (lambda: hs.reduce_halo(padded, 1, out=shifted), "out is not its interior"),
        (lambda: hs.reduce_halo(padded, 1, out=out, boundary="edge"), "disagree on boundary"),
        (lambda: hs.exchange_halo(out > 0, 1, boundary="antireflect"), "bool cannot do"),
    ):
        with pytest.raises(hs.RankError, match=message):
            mistake() if RANK == LAST else hs.reduce_halo(padded, 1, out=out)
    check_tensor(out, np.zeros(4 * SIZE))
