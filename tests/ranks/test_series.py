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
    hs.Series(shared).append(again, field(20))
    assert stored(shared) == [*((time, time) for time in range(kept)), (again, 20)]
    assert series.times == first.times == [*range(kept), again]
    aside = [*((time, time) for time in range(kept, 4)), (again, 10)]
    assert sorted(stored(shared, "*.superseded*")) == sorted(aside)


@once
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("async_op", [False, True])
def test_only_the_first_append_goes_back(shared, sign, async_op):
    series = hs.Series(shared, descending=sign < 0)
    for step in range(4):
        series.append(sign * step / 10, field(step), async_op)
    for time in (0.3, 0.1 + 0.2, np.float32(0.3), 0.25, -1):
        with pytest.raises(ValueError, match=f"rewind.*descending={sign > 0}"):
            series.append(sign * time, field(9), async_op).wait()
    assert stored(shared, "*") == [(sign * step / 10, step) for step in range(4)]
    hs.Series(shared, descending=sign < 0).append(sign * 0.15, field(5))
    assert stored(shared) == [(0, 0), (sign * 0.1, 1), (sign * 0.15, 5)]
    backwards = hs.Series(shared, descending=sign > 0)
    for call in (lambda: backwards.append(sign, field(9)), lambda: backwards.rewind(0)):
        with pytest.raises(ValueError, match=f"make it with descending={sign < 0}"):
            call()


@pytest.mark.parametrize("sign", [1, -1])
def test_rewind(shared, sign):
    series = hs.Series(shared / "out", descending=sign < 0)
    series.rewind(0)
    for value in (10, 20):
        for step in range(len(series.times), 5):
            series.append(sign * step * 0.1, field(value + step), async_op=True)
        series.rewind(sign * 0.3)  # which is less than 3 * 0.1
        assert series.times == [sign * step * 0.1 for step in range(4)]
    with pytest.raises(ValueError, match="call rewind"):
        series.append(sign * 0.3, field(0))
    series.rewind(-sign * np.inf)
    assert series.times == []
    assert sorted(value for _, value in stored(shared / "out", "*")) == [10, 11, 12, 13, 14, 24]


@once
@pytest.mark.parametrize(
    ("times", "again", "is_same"),
    [
        ([0.3], 0.1 + 0.2, True),
        ([0.1], np.float32(0.1), True),
        ([np.float32(0.7)], 0.7, True),
        ([np.float32(1 / 3)], 1 / 3, True),
        ([-0.0], 0, True),
        ([1], 1.0, True),
        ([0.3e17], (0.1 + 0.2) * 1e17, True),
        ([-0.1, 0], -0.3 + 3 * 0.1, True),
        ([9990, 10_000], np.cumsum(np.full(100_000, 0.1))[-1], True),
        ([9, 10], np.cumsum(np.full(100, 0.1, "f4"))[-1], True),
        ([0], 1e-20, False),
        ([1e-20], 2e-20, False),
        ([0, 1], 1 + 1e-9, False),
        ([2**53 - 1], 2**53, False),
        ([1.7e9], 1.7e9 + 0.001, False),
        ([1.7e9 - 86400, 1.7e9], 1.7e9 + 0.5, False),
        ([2451545.25], 2451545.5, False),
        (np.float32([1000.0001, 1000.0004]), np.float32(1000.0005), False),
    ],
)
def test_times_are_compared_by_what_they_mean(shared, times, again, is_same):
    series = hs.Series(shared)
    for time in times:
        series.append(time, {})
    hs.Series(shared).append(again, {})
    assert series.times == list(map(float, [*times[: len(times) - is_same], again]))


@once
@ranks(2)
def test_the_first_ranks_values(shared):
    series, time = hs.Series(shared), 0.1 + 0.2 if RANK == LAST else 0.3
    with pytest.raises(hs.RankError, match=r"replicas differ.*first=.*'u'"):
        series.append(time, {"u": FIELD + RANK})
    series.append(time, {"u": FIELD + RANK}, first="u")
    assert stored(shared, "*") == [(0.3, 0)]
    backwards = hs.ProcessMesh(list(range(LAST, -1, -1)))
    hs.Series(shared, group=backwards).append(time, {"u": FIELD + RANK}, first="u")
    assert stored(shared) == [(0.1 + 0.2, LAST)]


@once
@pytest.mark.parametrize(
    ("time", "arrays", "message"),
    [
        (np.nan, {}, "finite number"),
        ("0", {}, "finite number"),
        (np.complex64(1j), {}, "finite number"),
        (np.datetime64(0, "ns"), {}, "seconds since"),
        (2**53 + 1, {}, "float64 holds"),
        (np.array(2**53 + 1), {}, "float64 holds"),
        (np.array(1, "m8[ns]"), {}, "seconds since"),
        (0, FIELD, "must be a dict"),
        (0, {"time": 0}, "both a coordinate and one of the arrays"),
        (0, {"u": FIELD[0]}, "a name for each axis"),
    ],
)
def test_a_bad_append_sets_nothing_aside(shared, time, arrays, message):
    hs.Series(shared).append(0, field(0))
    with pytest.raises((TypeError, ValueError), match=message):
        hs.Series(shared, dims={"u": ("y", "x")}).append(time, arrays)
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
    with pytest.raises(hs.RankError, match="disagree on time"):
        hs.Series(shared).rewind(RANK == LAST)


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
