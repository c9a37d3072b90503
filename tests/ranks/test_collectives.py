import tracemalloc

import numpy as np
import oracle
import pytest
from job import LAST, RANK, SIZE, WORLD, check, get, grid, line, put, ranks

import hpcshard as hs


@pytest.fixture(params=["world", "dimension", "sub-mesh", "communicator"])
def team(request):
    """The ``group`` argument, and its ranks in order."""
    if request.param == "communicator":
        comm = WORLD.Split(RANK % 2, -RANK)
        yield comm, comm.allgather(RANK)
        comm.Free()
    elif request.param == "world":
        yield None, list(range(SIZE))
    else:
        mesh = grid()["y"] if request.param == "dimension" else line()[::-2]
        yield mesh, mesh.process_ids


def data(rank, shape=(3, 2), dtype="int32"):
    return oracle.values(shape, dtype, rank)


def total(members, op="sum", **options):
    return oracle.combine([data(rank, **options) for rank in members], op)


def test_all_reduce_reduce_and_broadcast(team):
    group, members = team
    inside, root = RANK in members, members[-1]
    arrays = [put(data(RANK)) for _ in range(3)]
    assert hs.all_reduce(arrays[0], hs.ReduceOp.MAX, group).is_completed()
    hs.reduce(arrays[1], root, "sum", group)
    hs.broadcast(arrays[2], root, group)
    hs.barrier(group)
    check(arrays[0], total(members, "max") if inside else data(RANK))
    check(arrays[1], total(members) if root == RANK else data(RANK))
    check(arrays[2], data(root if inside else RANK))


@pytest.mark.parametrize("form", ["concatenated", "stacked"])
def test_the_tensor_forms_split_by_group_size(team, form):
    group, members = team
    count, k = len(members), len(members) + 1
    shape = (count * k, 2) if form == "concatenated" else (count, k, 2)
    part, whole = put(np.zeros((k, 2), "int32")), put(np.zeros(shape, "int32"))
    hs.reduce_scatter_tensor(part, put(data(RANK, shape)), group=group)
    hs.all_gather_into_tensor(whole, put(data(RANK, (k, 2))), group)
    if RANK in members:
        check(part, total(members, shape=shape).reshape(count, k, 2)[members.index(RANK)])
        check(whole, np.stack([data(rank, (k, 2)) for rank in members]).reshape(shape))


def test_the_list_forms_take_uneven_shapes(team):
    group, members = team
    if RANK not in members:
        return
    me, places = members.index(RANK), range(len(members))
    gathered = [put(np.zeros((k, 2), "int32")) for k in places]
    hs.all_gather(gathered, put(data(RANK, (me, 2))), group)
    part = put(np.zeros((me, 2), "int32"))
    hs.reduce_scatter(part, [put(data(RANK, (k, 2))) for k in places], "min", group)
    swapped = [put(np.zeros((k + 1, me), "int32")) for k in places]
    hs.all_to_all(swapped, [put(data(RANK, (me + 1, k))) for k in places], group)
    check(part, total(members, "min", shape=(me, 2)))
    for k, rank in enumerate(members):
        check(gathered[k], data(rank, (k, 2)))
        check(swapped[k], data(rank, (k + 1, me)))


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_every_dtype_and_op(dtype):
    options = {"shape": (SIZE, 5), "dtype": dtype}
    mine = data(RANK, **options)
    for op in oracle.ops_for(dtype):
        expected = total(range(SIZE), op, **options)
        everywhere, at_root, part, entry = put(mine), put(mine), put(mine[0]), put(mine[0])
        hs.all_reduce(everywhere, op)
        hs.reduce(at_root, 0, op)
        hs.reduce_scatter_tensor(part, put(mine), op)
        hs.reduce_scatter(entry, [put(row) for row in mine], op)
        check(everywhere, expected)
        check(at_root, mine if RANK else expected)
        check(part, expected[RANK])
        check(entry, expected[RANK])
    whole, copy, rows, swapped = (
        put(mine),
        put(mine),
        [put(r) for r in mine],
        [put(r) for r in mine],
    )
    hs.all_gather_into_tensor(whole, put(mine[0]))
    hs.broadcast(copy, LAST)
    hs.all_gather(rows, put(mine[0]))
    hs.all_to_all(swapped, [put(row) for row in mine])
    check(copy, data(LAST, **options))
    for rank in range(SIZE):
        check(get(whole)[rank], data(rank, **options)[0])
        check(rows[rank], data(rank, **options)[0])
        check(swapped[rank], data(rank, **options)[RANK])


@pytest.mark.parametrize("shape", [(), (0, 2), (6, 4), (150, 100), (1100, 1000)])
def test_all_reduce_is_in_place_whatever_the_strides_and_byte_order(shape):
    expected = total(range(SIZE), shape=shape)
    wide = put(np.stack([data(RANK, shape)] * 2, axis=-1))
    hs.all_reduce(wide[..., 0])
    check(wide, np.stack([expected, data(RANK, shape)], axis=-1))
    swapped = np.array(data(RANK, shape), ">i4", order="F")
    hs.all_reduce(swapped)
    assert swapped.dtype == ">i4" and (swapped == expected).all()


@pytest.mark.parametrize("k", [2, 200_000])
@pytest.mark.parametrize("place", ["own", "first"])
def test_a_piece_may_be_a_view_of_the_large_array(k, place):
    at = RANK if place == "own" else 0
    whole = put(data(RANK, (SIZE, k)))
    hs.reduce_scatter_tensor(whole[at], whole)
    expected = total(range(SIZE), shape=(SIZE, k))
    check(whole[at], expected[RANK])
    hs.all_gather_into_tensor(whole, whole[at])
    check(whole, expected)
    rows = put(data(RANK, (SIZE, k)))
    hs.all_to_all([rows[j] for j in range(SIZE)], [rows[j] for j in range(SIZE)])
    check(rows, np.stack([data(rank, (SIZE, k))[RANK] for rank in range(SIZE)]))


def test_scalars_gather_and_read_only_arrays_broadcast():
    whole = put(np.zeros(SIZE))
    hs.all_gather_into_tensor(whole, put(float(RANK)))
    check(whole, np.arange(SIZE, dtype=float))
    array = np.full(3, RANK)
    array.flags.writeable = RANK != 0
    hs.broadcast(array, 0)
    check(array, [0, 0, 0])


def test_any_dlpack_exporter_works_in_place():
    class Exporter:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    array = np.ones((4, 2))
    hs.all_reduce(Exporter(array[:, 0]))
    check(array, [[SIZE, 1.0]] * 4)
    old = Exporter(array[:, 1])
    old.__dlpack__ = lambda stream=None: array[:, 1].__dlpack__()  # before DLPack 1.0
    hs.all_reduce(old)
    check(array, [[1.0 * SIZE] * 2] * 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: hs.reduce_scatter_tensor(np.ones(2), np.ones(2 * SIZE + 1)),
            ValueError,
            "needs input of shape",
        ),
        (
            lambda: hs.all_gather_into_tensor(np.ones((2, SIZE + 2)), np.ones(2)),
            ValueError,
            "needs output of shape",
        ),
        (
            lambda: hs.all_gather_into_tensor(np.ones(SIZE, "f4"), np.ones(1)),
            TypeError,
            "float64, but output is float32",
        ),
        (
            lambda: hs.all_gather([np.ones(1)] * (SIZE + 1), np.ones(1)),
            ValueError,
            "one array for each",
        ),
        (lambda: hs.all_reduce([1, 2]), TypeError, "NumPy or CuPy array"),
        (lambda: hs.all_reduce(np.broadcast_to(1, 3)), ValueError, "read-only"),
        (lambda: hs.all_reduce(np.ones(1), "median"), ValueError, "op must be one of"),
        (lambda: hs.all_reduce(np.ones(1), line()), TypeError, "op must be one of"),
        (lambda: hs.all_reduce(np.ones(1, int), "avg"), ValueError, "floating-point"),
        (lambda: hs.all_reduce(np.ones(1), group="dp"), TypeError, "group must be a mesh"),
        (lambda: hs.broadcast(np.ones(1), SIZE), ValueError, "not in the group"),
        (lambda: hs.send(np.ones(1), SIZE), ValueError, "one of the job's"),
        (lambda: hs.send(np.ones(1), RANK), ValueError, "would never end"),
    ],
)
def test_mistakes_are_refused_on_every_rank(call, error, message):
    with pytest.raises(error, match=message):
        call()


@ranks(2)
def test_outputs_must_not_be_one_array():
    with pytest.raises(ValueError, match="share memory"):
        hs.all_gather([np.ones(1)] * SIZE, np.ones(1))


@pytest.mark.parametrize("length", [5, 4_000_000])
def test_a_read_only_array_is_broadcast_without_a_copy(length):
    array = np.full(length, RANK + 1)
    array.flags.writeable = RANK != 0
    hs.broadcast(array, 0)  # makes the buffers
    tracemalloc.start()
    hs.broadcast(array, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    check(array, np.ones(length, int))
    assert peak < 1 << 20
