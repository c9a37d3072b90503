"""Series: one netCDF-4 file for each time, and runs that start again."""

import netCDF4
import numpy as np
import oracle
import pytest
from job import LAST, RANK, S1, WORLD, line, put, ranks

import hpcshard as hs

once = pytest.mark.once
FIELD = oracle.numbered((5, 7), "float32")


def field(value):
    return {"u": hs.shard_tensor(put(FIELD + np.float32(value)), line(), [S1])}


def stored(folder, pattern="*.nc"):
    """Return the time and the value of each file, in the order of their names."""
    found = []
    for path in sorted(folder.glob(pattern)):
        with netCDF4.Dataset(path) as file:
            value = file["u"][0, 0, 0]
            oracle.assert_same(file["u"][...].data, FIELD[None] + value)
            found.append((*file["time"][...].tolist(), value))
    WORLD.Barrier()
    return found


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_each_time_is_a_file(shared, compression):
    series = hs.Series(
        shared / "run" / "out",
        dims={"u": ("y", "x"), "rarely": ("time", "x")},
        coords={"x": np.arange(7.0)},
        attrs={"time": {"units": "days since 2000-01-01"}, "rarely": {"units": "K"}},
        compression=compression,
    )
    assert series.times == []
    times = [-10, -2.5, 1e-9, np.float32(9), 10]
    for step, time in enumerate(times):
        more = {"rarely": FIELD[0], "y": np.arange(5), "energy": 1.5} if step == 4 else {}
        series.append(time, field(step) | more, async_op=step > 1)
    assert series.times == times
    assert stored(shared / "run" / "out") == [(time, step) for step, time in enumerate(times)]
    with netCDF4.Dataset(shared / "run" / "out" / "time-000000004.nc") as file:
        assert {name: " ".join(v.dimensions) for name, v in file.variables.items()} == {
            **{name: name for name in ("time", "x", "y")},
            "u": "time y x",
            "rarely": "time x",
            "energy": "time",
        }
        assert (file["time"].units, file["rarely"].units) == ("days since 2000-01-01", "K")
        assert file["u"].filters()["zlib"] == bool(compression)


@once
@pytest.mark.parametrize(("again", "kept"), [(2, 2), (1.5, 2), (3, 3), (-1, 0), (4, 4)])
def test_a_restart_sets_later_times_aside(shared, again, kept):
    first = hs.Series(shared)
    for time in range(4):
        first.append(time, field(time))
    series = hs.Series(shared)
    assert series.times == [0, 1, 2, 3]
    series.append(again, field(10))
    series.append(again, field(20))
    assert stored(shared) == [*((time, time) for time in range(kept)), (again, 20)]
    assert series.times == first.times == [*range(kept), again]
    aside = [*((time, time) for time in range(kept, 4)), (again, 10)]
    assert sorted(stored(shared, "*.superseded*")) == sorted(aside)


@once
@pytest.mark.parametrize(
    ("time", "arrays", "message"),
    [
        (np.nan, {}, "finite number"),
        ("0", {}, "finite number"),
        (np.complex64(1j), {}, "finite number"),
        (np.datetime64(0, "ns"), {}, "seconds since"),
        (2**53 + 1, {}, "float64 holds"),
        (0, FIELD, "must be a dict"),
        (0, {"time": 0}, "both a coordinate and one of the arrays"),
        (0, {"u": FIELD[0]}, "a name for each axis"),
    ],
)
def test_a_bad_append_sets_nothing_aside(shared, time, arrays, message):
    series = hs.Series(shared, dims={"u": ("y", "x")})
    series.append(0, field(0))
    with pytest.raises((TypeError, ValueError), match=message):
        series.append(time, arrays)
    assert stored(shared, "*") == [(0, 0)]


@once
def test_a_run_that_branches_from_links_leaves_the_other_run_alone(shared):
    hs.Series(shared / "old").append(0, field(1))
    if RANK == 0:
        (shared / "time-000000000.nc").symlink_to("old/time-000000000.nc")
    hs.Series(shared).append(0, field(2))
    assert (stored(shared / "old"), stored(shared)) == ([(0, 1)], [(0, 2)])


@once
@ranks(2)
def test_ranks_that_differ_in_the_time(shared):
    with pytest.raises(hs.RankError, match="disagree on time"):
        hs.Series(shared).append(RANK == LAST, field(0))


@once
def test_the_time_is_the_series_own(shared):
    for options in ({"coords": {"time": [0]}}, {"dims": {"u": ("x", "time")}}):
        with pytest.raises(ValueError, match="leave that name out"):
            hs.Series(shared, **options)


@once
def test_a_damaged_file_is_named(shared):
    if RANK == 0:
        (shared / "time-000000000.nc").write_text("half a copy")
    WORLD.Barrier()
    series = hs.Series(shared)
    for call in (lambda: series.times, lambda: series.append(1, field(1))):
        with pytest.raises(hs.CheckpointError, match=r"time-000000000\.nc.*move that file away"):
            call()
