"""select and split, beside xarray's isel of the same data."""

import random
import warnings

import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, SIZE, WORLD, R, check, check_tensor, grid, line, ranks

import hpcshard as hs

once = pytest.mark.once
DIMS, SHAPE = ("time", "lat", "lon"), (13, 90, 71)
PACKED = {"dtype": "int16", "scale_factor": 0.25, "_FillValue": -1}
KINDS = {
    "contiguous.nc": {},
    "gzip.nc": {"zlib": True, "chunksizes": (3, 20, 32)},
    "classic.nc": {},
    "2.zarr": {"chunks": (4, 45, 30), "order": "F"},
    "3.zarr": {"chunks": (3, 30, 36), "shards": (6, 60, 72)},
    "checkpoint.h5": {},
}


def climate(shape=SHAPE):
    import xarray

    t = oracle.numbered(shape, "float64")
    rain = np.where(t % 7 == 0, np.nan, t % 999)
    variables = {"t": (DIMS, t), "rain": (DIMS, rain), "land": (DIMS[:0:-1], t[0].T % 3 == 0)}
    coords = {name: np.arange(n) / 2 for name, n in zip(DIMS, shape, strict=True)}
    return xarray.Dataset(variables | {"g": 9.81}, coords)


def written(folder, kind, data, storage=None):
    from hpcshard.checkpoint.convert import convert_file

    path, storage = folder / kind, dict(storage or KINDS[kind])
    order = storage.pop("order", "C")
    encoding = {"t": storage, "rain": storage | PACKED}
    with warnings.catch_warnings(action="ignore"):
        if RANK == 0 and kind.endswith(".zarr"):
            import zarr

            with zarr.config.set({"array.order": order}):
                data.to_zarr(path, zarr_format=int(kind[0]), encoding=encoding)
        elif RANK == 0 and kind == "classic.nc":
            data.to_netcdf(path, format="NETCDF3_64BIT", unlimited_dims=["time"], encoding=encoding)
        elif RANK == 0:
            data.to_netcdf(path.with_suffix(".nc"), encoding=encoding)
    WORLD.Barrier()
    if kind == "checkpoint.h5":
        convert_file(path.with_suffix(".nc"), path, grid(), {"t": [S0, S1]})
    return path


def any_index(rng, n):
    def end():
        return rng.choice([None, rng.randint(-n - 2, n + 2)])

    return rng.choice(
        [
            rng.randrange(-n, n),
            slice(rng.randrange(n // 3), None, rng.choice([1, 2, 3])),
            slice(-1 - rng.randrange(n // 3), None, rng.choice([-1, -2, -5])),
            slice(end(), end(), rng.choice([None, -1, 4, -7, 40, 10**6])),
            rng.choices(range(-n, n), k=rng.choice([0, 1, 5, n])),
            np.array([rng.random() < 0.5 for _ in range(n)]),
        ]
    )


def compare(path, data, select, split, mesh):
    expected = data.isel(select)
    state = hs.load(path, mesh, select=select, split=split)
    assert state.keys() == expected.variables.keys()
    for name, x in state.items():
        check_tensor(x, expected[name].values)
        axes = {
            on: expected[name].dims.index(d) for d, on in split.items() if d in expected[name].dims
        }
        assert x.placements == [hs.Shard(axes[on]) if on in axes else R for on in mesh.dim_names]
    targets = {
        name: hs.zeros(x.shape, mesh, x.placements, dtype=x.dtype) for name, x in state.items()
    }
    targets["rain"] = np.zeros(state["rain"].shape, "f4", order="F")
    hs.load_into(path, targets, select=select, cast=True)
    check(targets.pop("rain"), expected.rain.values.astype("f4"))
    for name, x in targets.items():
        check_tensor(x, expected[name].values)


@pytest.mark.parametrize("kind", KINDS)
def test_as_xarray_selects(shared, kind):
    data, rng = climate(), random.Random(kind)
    path = written(shared, kind, data)
    compare(path, data, {}, {"lat": "x", "lon": "y"}, grid())
    for _ in range(4):
        select = {d: any_index(rng, n) for d, n in data.sizes.items() if rng.random() < 0.7}
        kept = [d for d in DIMS if not isinstance(select.get(d), int)]
        rng.shuffle(kept)
        mesh = rng.choice([grid(), line(), line(max(LAST, 1))])
        compare(path, data, select, dict(zip(kept, mesh.dim_names, strict=False)), mesh)


def bytes_read():
    with open("/proc/self/io") as counts:
        return int(counts.readline().split()[1])


@pytest.mark.parametrize(
    ("kind", "storage"),
    [
        ("contiguous.nc", None),
        ("classic.nc", None),
        ("gzip.nc", {"chunksizes": (2, 32, 512)}),
        ("3.zarr", {"chunks": (2, 64, 512), "compressors": None}),
    ],
)
def test_a_rank_reads_little_more_than_its_part(shared, kind, storage):
    data = climate((12, 384, 512))
    path = written(shared, kind, data, storage)

    def cost(select, split):
        before = bytes_read()
        t = hs.load(path, line(), keys="t", select=select, split=split)["t"]
        count = bytes_read() - before
        check_tensor(t, data.t.isel(select).values)
        return count, t

    hs.load(path, group=hs.ProcessMesh([RANK]), keys="g")  # which imports on every rank
    opening = max(WORLD.allgather(cost({"time": slice(0)}, {})[0]))
    for select, split in (
        ({"time": slice(2, 10), "lat": slice(None, None, -1)}, {"lat": "x"}),
        ({"time": [10, 11, 0, 1]}, {"lon": "x"}),
        ({"lat": slice(128, 256)}, {}),
    ):
        count, t = cost(select, split)
        assert count - opening < 1.3 * 8 * np.prod(t.shape) / SIZE + (1 << 20)
    check_tensor(
        cost({"time": slice(1, None), "lat": slice(-9, 3, -1)}, {"lat": "x"})[1],
        data.t[1:, -9:3:-1].values,
    )


@once
def test_index_and_rules_apply_to_what_is_selected(shared):
    whole = oracle.numbered((4, 6, 5))
    hs.export(path := shared / "a.nc", {"u": whole, "v": whole[0]}, dims={"u": DIMS, "v": DIMS[1:]})
    options = {"select": {"time": np.int8(-1), "lat": (5, 0, 3)}, "index": {"u": np.s_[1, ::2]}}
    state = hs.load(path, line(), split={"lon": "x", "lat": None}, **options)
    check_tensor(state["u"], whole[-1, 0, ::2])
    assert (state["u"].placements, state["v"].placements) == ([S0], [S1])
    seen = {}
    hs.load(
        path, line(), lambda path, info: seen.update({path: (info.dims, info.shape)}), **options
    )
    assert seen == dict.fromkeys("uv", (DIMS[1:], (3, 5)))
    state = hs.load_into(
        path, {"w": np.zeros(5, int)}, rename={"u": "w"}.get, select={"time": 1, "lat": 2}
    )
    check(state["w"], whole[1, 2])


def test_several_dimensions_of_a_mesh_split_one_of_the_file(shared):
    whole = oracle.numbered((9, 9))
    hs.export(path := shared / "a.nc", {"u": whole}, dims=("n", "n"))
    for names in ("x", "y"), ("y", "x"):
        u = hs.load(path, mesh := grid(), split={"n": names})["u"]
        check_tensor(u, whole)
        at = dict(zip(mesh.dim_names, mesh.coordinate(), strict=True))
        place = at[names[0]] * mesh.get_dim_size(names[1]) + at[names[1]]
        starts = WORLD.allgather((place, u.box[0].start))
        assert sorted(starts) == sorted(starts, key=lambda pair: pair[::-1])


def test_a_checkpoint_keeps_its_layouts_and_its_ties(shared):
    whole = oracle.numbered((6, 5), "float32")
    x = hs.shard_tensor(whole, line(), [S1])
    with hs.CheckpointManager(shared) as manager:
        manager.save(1, {"x": x, "y": x, "step": 1})
        state = manager.restore(select={"dim_0": 2, "dim_1": slice(None, None, -1)})
        check_tensor(state["x"], whole[2, ::-1])
        assert (state["x"].placements, state["step"]) == ([S0], 1)
        state["y"] = state["x"]
        manager.restore(into=state, select={"dim_0": 4})
        check_tensor(state["y"], whole[4])


@once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": [3]}, "select maps dimensions to indices"),
        (
            {"select": {"tme": 0}},
            "'tme', but no array has such a dimension; they have 'time', 'lat'",
        ),
        ({"select": {"time": 4}}, "the index 4 for 'time', but that dimension of 'u' has length 4"),
        ({"select": {"time": [0, -5]}}, "the index -5"),
        ({"select": {"time": [True, False]}}, "a mask of length 2"),
        *(
            ({"select": {"time": bad}}, "select takes positions")
            for bad in (1.0, "2000", None, True, [[0]], [0.5], slice(0.5, 2), slice(0, 2, 0))
        ),
        ({"split": ["lat"]}, "split maps the file's dimensions"),
        ({"split": {"lat": "z"}}, r"\['x'\].*'z' for 'lat'"),
        ({"split": {"lon": "x"}}, "has 'lon', but no array has such a dimension"),
        ({"split": {"time": "x"}, "select": {"time": 0}}, "applies after select, has 'time'"),
        ({"split": {"time": "x", "lat": "x"}}, "'u'.*gives 'x' to both 'time' and 'lat'"),
        ({"split": {"lat": "x"}, "placements": [S0]}, "a mesh and no placements"),
        ({"split": {"lat": "x"}, "mesh": None}, "a mesh and no placements"),
    ],
)
def test_mistakes(shared, options, message):
    hs.export(path := shared / "a.nc", {"u": np.ones((4, 3))}, dims=DIMS[:2])
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        hs.load(path, **{"mesh": line()} | options)


@once
def test_a_dimension_may_be_shorter_in_a_group_that_is_not_loaded(shared):
    arrays = {"daily": {"u": np.arange(9)}, "monthly": {"u": np.arange(2)}}
    hs.export(path := shared / "a.nc", arrays, dims=("time",))
    check_tensor(hs.load(path, keys="daily", select={"time": 7})["daily"]["u"], 7)


@once
@ranks(2)
def test_ranks_that_differ(shared):
    hs.export(path := shared / "a.nc", {"u": np.ones((4, 3))}, dims=DIMS[:2])
    with pytest.raises(hs.RankError, match="disagree on select"):
        hs.load(path, select={"time": 1} if RANK == LAST else None)
    with pytest.raises(hs.RankError, match="disagree on 'u'"):
        hs.load(path, line(), split={DIMS[RANK == LAST]: "x"})


@pytest.mark.parametrize("name", ["a.h5", "a.npy"])
def test_files_that_are_read_in_whole_blocks(shared, name):
    whole, path = oracle.numbered((1100, 1000), "int32"), shared / name
    if name == "a.h5":
        hs.save(path, {"a": hs.shard_tensor(whole, line(), [S0])})
    elif RANK == 0:
        np.save(path, np.asfortranarray(whole.astype(">i4")))
    WORLD.Barrier()
    select = {"dim_0": slice(1090, 3, -3), "dim_1": [999, 0, 501, 0]}
    for placement in (S0, R, hs.Shard(0, block=7)):
        a = hs.load(path, line(), [placement], select=select)["a"]
        check_tensor(a, whole[1090:3:-3, [999, 0, 501, 0]])


def test_a_long_axis_that_is_not_split(shared):
    """Its slabs share a plan; the first and the last are shorter."""
    import h5py

    if SIZE > 3:
        pytest.skip("the file would grow with the ranks")
    whole = np.arange((8 * SIZE + 3) * 500_000, dtype="int32").reshape(1, -1, 500, 1000)
    if RANK == 0:
        with h5py.File(shared / "a.h5", "w") as file:
            file.create_dataset("a", data=whole, chunks=(1, 2, 500, 1000))
    WORLD.Barrier()
    for placement in (S1, R, hs.Partial()):
        a = hs.load(shared / "a.h5", line(), [placement], index={"a": np.s_[0, 1:]})["a"]
        check_tensor(hs.reshard(a, line(), [S1]), whole[0, 1:])


@once
def test_datasets_that_are_stored_in_unusual_ways(shared):
    import h5py

    whole, path = oracle.numbered((6, 5), "int32"), shared / "a.h5"
    if RANK == 0:
        with h5py.File(shared / "b.h5", "w") as other:
            other["u"] = whole
        with h5py.File(path, "w", userblock_size=512) as file:
            file["big-endian"], file["linked"] = whole.astype(">i4"), h5py.ExternalLink("b.h5", "u")
            kind = h5py.h5t.STD_I32LE.copy()
            kind.set_precision(12)
            kind.set_offset(4)
            h5py.h5d.create(file.id, b"shifted", kind, h5py.h5s.create_simple(whole.shape))
            file["shifted"][...] = whole
            for time in ("never", "ifset"):
                options = {"shape": whole.shape, "dtype": "i4", "fill_time": time}
                file.create_dataset(f"unwritten/{time}", **options)
                file.create_dataset(f"sparse/{time}", chunks=(3, 5), **options)[:3] = whole[:3]
    WORLD.Barrier()
    state = hs.load(path, line(), select={"dim_0": slice(None, None, -1)}, split={"dim_0": "x"})
    for name in ("big-endian", "linked", "shifted"):
        check_tensor(state[name], whole[::-1])
    for time in ("never", "ifset"):
        check_tensor(state["unwritten"][time], 0 * whole)
        check_tensor(state["sparse"][time], np.where(whole < 15, whole, 0)[::-1])
