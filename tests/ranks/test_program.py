import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, R, check, check_tensor, get, grid, line, put, ranks

import hpcshard as hs


def noise(shape, seed, dtype="float32"):
    return np.asarray(np.random.default_rng([RANK, seed]).normal(size=shape)).astype(dtype)


def calls(v):
    """Every kind of call, with chains of dependence; ``v`` has arrays, or a Program's values."""
    rows, swapped = [v[f"row{k}"] for k in range(SIZE)], [v[f"swapped{k}"] for k in range(SIZE)]
    hs.all_reduce(v["a"], group=grid()["x"])
    hs.all_reduce(v["a"], "avg")
    hs.all_reduce(v["b"])
    hs.all_reduce(v["half"])
    hs.all_reduce(v["scalar"], "max")
    hs.all_reduce(v["large"])
    hs.all_gather_into_tensor(v["stack"], v["a"])
    hs.reduce_scatter_tensor(v["b"], v["stack"])
    hs.broadcast(v["scalar"], LAST)
    hs.reduce(v["half"], 0, "min", line(max(SIZE - 1, 1)))
    hs.all_to_all(swapped, rows)
    hs.reduce_scatter(v["a"], swapped)
    hs.all_gather(rows, v["a"])
    task = hs.send(v["a"], (RANK + 1) % SIZE, async_op=True)
    hs.recv(v["b"], (RANK - 1) % SIZE)
    task.wait()
    hs.all_reduce(v["b"], "prod")
    return hs.reshard(hs.reshard(v["x"], line(1), [R]), grid(), [S1, S0])


def test_a_program_gives_the_bits_of_the_plain_calls():
    shapes = dict.fromkeys(
        ["a", "b", "half", *(f"{n}{k}" for n in ("row", "swapped") for k in range(SIZE))], (3, 5)
    )
    shapes |= {"scalar": (), "large": (300_000,), "stack": (SIZE, 3, 5)}
    dtypes = dict.fromkeys(shapes, "float32") | {"half": "float16"}
    layout, program = hs.Layout((7, 6), line(), [S0]), hs.Program()
    symbols = {name: program.input(name, shape, dtypes[name]) for name, shape in shapes.items()}
    program.output("y", calls(symbols | {"x": program.input("x", layout, "int64")}))
    program.output("a", symbols["a"])
    for run in range(3):
        whole = oracle.numbered((7, 6)) + run
        plain, fed = (
            {
                name: put(noise(shapes[name], 99 * run + k, dtypes[name]))
                for k, name in enumerate(shapes)
            }
            | {"x": hs.shard_tensor(whole, line(), [S0])}
            for _ in range(2)
        )
        calls(plain)
        outputs = program.run(fed)
        check_tensor(outputs["y"], whole)
        assert outputs["a"] is fed["a"]
        for name in shapes:
            check(fed[name], get(plain[name]))


def test_small_calls_share_one_check_and_work_on_views():
    program = hs.Program()
    for k in range(50):
        hs.all_reduce(program.input(f"g{k}", 4, "int64"))
    table = put(np.ones((4, 50), int))
    feeds = {f"g{k}": table[:, k] for k in range(50)}
    program.run(feeds)
    with hs.trace() as calls:
        program.run(feeds)
    assert [call.name for call in calls] == ["Program.run"]
    check(table, np.full((4, 50), SIZE**2))


@ranks(3)
def test_ranks_may_record_only_their_own_calls():
    program, feeds = hs.Program(), {}
    for name, members in (("a", [0, 1]), ("b", [1, 2]), ("c", [0, 1])):
        if RANK in members:
            hs.all_reduce(program.input(name, 2, "int64"), group=hs.ProcessMesh(members))
            feeds[name] = put([1, RANK])
    program.run(feeds)
    for name, array in feeds.items():
        check(array, [2, 3 if name == "b" else 1])


def test_it_prints_as_a_list():
    program, mesh, everyone = hs.Program(), line(), f"ranks 0-{LAST}" if LAST else "rank 0"
    hs.all_reduce(program.input("g", 8, "float32"), "max", mesh)
    x = program.input("x", hs.Layout((4, 2), mesh, [S0]), "int8")
    program.output("y", hs.reshard(x, mesh, [S1]))
    assert str(program).splitlines() == [
        "Program",
        "  input g: float32 (8,)",
        f"  input x: int8 (4, 2) as [S(0)] on (x={SIZE}) of {everyone}",
        f"  all_reduce(g, op=max) over {everyone}",
        f"  %1 = reshard(x) to [S(1)] on (x={SIZE}) of {everyone}",
        "  output y = %1",
    ]


def test_inputs_that_share_memory():
    program = hs.Program()
    hs.all_gather_into_tensor(
        program.input("whole", (SIZE, 2), "int64"), program.input("own", 2, "int64")
    )
    whole = put(np.full((SIZE, 2), RANK))
    program.run({"whole": whole, "own": whole[RANK]})
    check(whole, np.arange(SIZE).repeat(2).reshape(SIZE, 2))

    program = hs.Program()
    hs.all_reduce(program.input("a", 2, "int64"))
    hs.all_reduce(program.input("b", 2, "int64"))
    with pytest.raises(ValueError, match="share memory"):
        program.run({"a": whole[0], "b": whole[0]})


@ranks(2)
def test_a_bad_feed_on_one_rank_reaches_all_that_would_wait():
    program = hs.Program()
    g = program.input("g", 2, "float64")
    hs.all_reduce(g, group=line(2))
    hs.all_reduce(g)
    for _ in range(2):
        with pytest.raises(hs.RankError, match=r"input 'g' is float64 \(3,\)"):
            program.run({"g": put(np.ones(2 + (RANK == 0)))})
    good = put(np.ones(2))
    program.run({"g": good})
    check(good, np.full(2, SIZE + 2.0))
    with pytest.raises(ValueError, match=r"\['g'\] are missing, and \['h'\] are unknown"):
        program.run({"h": good})


def test_read_only_inputs_missing_inputs_and_reshard_many():
    program, layout = hs.Program(), hs.Layout((4,), line(), [S0])
    hs.broadcast(program.input("g", 2, "int64"), 0)
    program.output(
        "y", hs.reshard_many({0: program.input("x", layout, "float32")}, {0: (line(), [R])})[0]
    )
    x, array = hs.zeros(4, line(), [S0]), np.full(2, RANK)
    array.flags.writeable = RANK != 0
    check_tensor(program.run({"g": array, "x": x})["y"], np.zeros(4, "float32"))
    check(array, [0, 0])
    del array
    with pytest.raises(TypeError, match="input 'g' must be"):
        program.run({"g": None, "x": x})


def test_mistakes_in_recording_raise_at_once():
    program = hs.Program()
    g = program.input("g", 2, "int32")
    for mistake in (
        lambda: hs.all_reduce(g, "avg"),
        lambda: program.input("g", 2, "int32"),
        lambda: hs.all_gather_into_tensor(hs.Program().input("h", 2 * SIZE, "int32"), g),
    ):
        with pytest.raises(ValueError):
            mistake()
    for mistake in (
        lambda: hs.all_gather_into_tensor(np.ones(2 * SIZE, "int32"), g),
        lambda: hs.reshard(g, line(), [R]),
        lambda: program.output("y", np.ones(2)),
    ):
        with pytest.raises(TypeError):
            mistake()


def test_an_array_in_the_place_of_one_that_is_gone_is_checked():
    program = hs.Program()
    hs.all_reduce(program.input("g", 4, "float32"))
    for _ in range(5):  # each new array is likely to get the address of the last
        program.run({"g": np.ones(4, "float32")})
        with pytest.raises(ValueError, match="declared"):
            program.run({"g": np.ones(4, "int32")})


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_small_all_reduces_of_any_dtype_shape_and_memory_order(dtype):
    shapes, program = {"a": (3, 2), "b": (), "c": (0, 2), "d": (5,)}, hs.Program()
    op = "sum" if "sum" in oracle.ops_for(dtype) else "max"
    for name, shape in shapes.items():
        hs.all_reduce(program.input(name, shape, dtype), op)
    ways = [np.copy, lambda a: a.copy("F"), lambda a: a.astype(a.dtype.newbyteorder()), np.copy]
    for way in ways[: 2 if oracle.is_narrow(np.dtype(dtype)) else 4]:
        terms = {n: np.asarray(oracle.numbered(s) % 3 + 1).astype(dtype) for n, s in shapes.items()}
        feeds = {name: way(term) if RANK == LAST else term.copy() for name, term in terms.items()}
        program.run(feeds)
        for name, term in terms.items():
            hs.all_reduce(term, op)
            check(feeds[name].astype(dtype), term)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("odd", ["none", "strided", "big-endian", "on the host"])
def test_many_small_all_reduces_are_joined_without_changing_a_bit(dtype, odd):
    rng, program, feeds, expected = np.random.default_rng(0), hs.Program(), {}, {}
    for name, shape in enumerate([(), (0, 3), *[(k, 3) for k in range(1, 20)]]):
        terms = rng.normal(size=(SIZE, *shape)).astype(dtype)
        hs.all_reduce(program.input(str(name), shape, dtype), "avg")
        feeds[str(name)], expected[str(name)] = put(terms[RANK]), oracle.combine(list(terms), "avg")
    last = terms[RANK]
    feeds["20"] = {
        "none": feeds["20"],
        "strided": put(last.repeat(2, axis=1))[:, ::2],
        "big-endian": last.astype(">f4" if dtype == "float32" else dtype),
        "on the host": last.copy(),
    }[odd]
    tensors = {
        name: hs.dtensor_from_local(array, line(), [hs.Partial("avg")], shape=array.shape)
        for name, array in feeds.items()
    }
    results = hs.reshard_many(tensors, dict.fromkeys(tensors, (line(), [])))
    program.run(feeds)
    for name, array in feeds.items():
        check(results[name].local, expected[name])
        check(array.astype(dtype) if isinstance(array, np.ndarray) else array, expected[name])
    (batch,) = program._batches
    assert len(batch.call._negotiation._routes) == 2  # the empty array, and all the others


def test_open_lengths_are_those_of_each_run():
    program = hs.Program()
    shapes = {"g": [-1, 2], "joined": [-1, 2], "stack": [SIZE, -1, 2], "got": [None, 2], "b": 3}
    v = {name: program.input(name, shape, "int64") for name, shape in shapes.items()}
    hs.all_reduce(v["b"], "max")
    hs.all_gather_into_tensor(v["joined"], v["g"])
    hs.all_gather_into_tensor(v["stack"], v["g"])
    hs.send(v["g"], (RANK + 1) % SIZE)
    hs.recv(v["got"], (RANK - 1) % SIZE)
    hs.all_reduce(v["g"])
    assert "input stack: int64 (" + f"{SIZE}, -1, 2)" in str(program)
    for length in (3, 0, 20_000, 3):
        terms = oracle.numbered((SIZE, length, 2))
        expected = {"g": terms.sum(axis=0), "joined": terms.reshape(-1, 2), "stack": terms}
        expected |= {"got": terms[RANK - 1], "b": np.full(3, LAST)}
        feeds = {name: put(np.full_like(array, RANK)) for name, array in expected.items()}
        feeds["g"] = put(terms[RANK])
        program.run(feeds)
        for name, array in expected.items():
            check(feeds[name], array)


@ranks(2)
@pytest.mark.once
def test_open_lengths_that_do_not_fit_are_errors_on_all_ranks():
    program, odd = hs.Program(), RANK == LAST
    part, whole = (program.input(name, (-1, 2), "float64") for name in ("part", "whole"))
    hs.all_gather_into_tensor(whole, part)

    def run(rows, all_rows, columns=2):
        program.run({"part": np.ones((rows, columns)), "whole": np.ones((all_rows, 2))})

    for message, lengths in (
        ("needs output of shape", (1, SIZE + odd)),
        ("disagree on shape", (1 + odd, SIZE * (1 + odd))),
        (r"declared as part: float64 \(-1, 2\)", (1, SIZE, 2 + odd)),
    ):
        with pytest.raises(hs.RankError, match=message):
            run(*lengths)
        run(1, SIZE)
    with pytest.raises(ValueError, match="-1 counts as 0 and fits another -1"):
        hs.all_gather_into_tensor(program.input("fixed", (SIZE, 2), "float64"), part)
    with pytest.raises(ValueError, match="at least -1"):
        program.input("negative", (-2,), "float64")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # NumPy's, for setting these
@pytest.mark.parametrize("is_tensor", [False, True])
@pytest.mark.parametrize("change", ["read-only", "dtype", "shape"])
def test_an_array_that_changes_between_runs_is_an_error_on_all_ranks(change, is_tensor):
    program, array = hs.Program(), np.ones(4, "float32")
    if is_tensor:
        fed = hs.dtensor_from_local(array, line(), [R], shape=4)
        x = hs.shard_tensor(array, line(), [S0], device="cpu")
        source = program.input("x", x.layout, "float32")
        hs.reshard(source, line(), [R], out=program.input("g", fed.layout, "float32"))
        feeds, array = {"g": fed, "x": x}, fed.local
    else:
        hs.all_reduce(program.input("g", 4, "float32"), "max")
        feeds = {"g": array}
    program.run(feeds)
    array[...] = RANK + 2
    if RANK == LAST and change == "read-only":
        array.flags.writeable = False
    elif RANK == LAST:
        setattr(array, change, {"dtype": np.int32, "shape": (2, 2)}[change])
    before = array.tobytes()
    with pytest.raises((ValueError, hs.RankError), match="input 'g' is"):
        program.run(feeds)
    assert array.tobytes() == before
