"""Series: one netCDF-4 file for each time, and runs that start again."""

import datetime
import shutil
import warnings

import netCDF4
import numpy as np
import oracle
import pytest
from job import LAST, RANK, S1, SIZE, WORLD, check_tensor, line, put, ranks
from launching import DATA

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
        assert [name for name, d in file.dimensions.items() if d.isunlimited()] == ["time"]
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
        (np.datetime64(0, "ns"), {}, "is no date.*has none"),
        (np.datetime64("NaT", "s"), {}, "not NaT"),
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


def joined(folder, **options):
    """Open a series as the manual does."""
    import xarray

    options = {"data_vars": "minimal", "coords": "minimal", "compat": "override"} | options
    paths = sorted(folder.glob("*.nc"))
    with xarray.open_mfdataset(paths, combine="nested", concat_dim="time", **options) as found:
        return found.load()


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_records_of_several_blocks_and_of_none(shared, compression):
    whole = oracle.numbered((1001, 1100), "float32")
    arrays = {"u": hs.shard_tensor(put(whole), line(), [S1]), "none": np.ones((0, 2)), "step": 3}
    arrays["half"] = (whole[:7] % 64).astype("float16")
    hs.Series(shared, compression=compression).append(0, arrays)
    path = shared / "time-000000000.nc"
    if RANK == 0:
        with netCDF4.Dataset(path, "a") as file:  # as tools that join records do
            file["step"][1] = 4
            file["u"][1] = -whole
            oracle.assert_same(file["u"][...].data, np.stack([whole, -whole]))
            oracle.assert_same(file["half"][0].data, whole[:7] % 64)
            assert file["step"][...].tolist() == [3, 4] and file["none"].shape == (2, 0, 2)
    WORLD.Barrier()
    state = {"u": hs.zeros(whole.shape, line(), [S1])}
    hs.load_into(path, state, keys="u", select={"time": 0})
    check_tensor(state["u"], whole)


def test_static_arrays_have_no_time(shared):
    static = {"depth": field(9)["u"], "g": 9.81, "ice": {"mask": FIELD > 3}}
    series = hs.Series(shared, dims=("y", "x"), attrs={"depth": {"units": "m"}}, static=static)
    for step in range(2):
        series.append(step, field(step) | {"ice": {"age": FIELD}}, async_op=bool(step))
    with pytest.raises(ValueError, match="'ice/mask' is both static and appended"):
        series.append(5, {"ice": {"mask": FIELD}})
    assert series.times == [0, 1]
    infos = hs.read_metadata(shared / "time-000000001.nc")
    assert (infos["ice/mask"].dims, infos["ice/age"].dims) == (("y", "x"), ("time", "y", "x"))
    if RANK == 0:
        found = joined(shared)
        assert (found.depth.dims, found.depth.units, found.g.item()) == (("y", "x"), "m", 9.81)
        oracle.assert_same(found.depth.values, FIELD + 9)
        oracle.assert_same(found.u.values, np.stack([FIELD, FIELD + 1]))
    hs.Series(shared / "unnamed", static={"depth": FIELD}).append(0, field(0))
    infos = hs.read_metadata(shared / "unnamed" / "time-000000000.nc")
    assert infos["u"].dims == ("time", *infos["depth"].dims)
    for bad, message in (
        ([FIELD], "must be a dict"),
        ({"time": 0}, "coordinate"),
        ({"a": ""}, "a"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            hs.Series(shared, static=bad)


@once
@pytest.mark.parametrize(
    ("units", "step"),
    [
        (None, np.timedelta64(6, "h")),
        (None, np.timedelta64(500, "ms")),
        (None, np.timedelta64(1, "ns")),
        ("days since 1850-1-1", np.timedelta64(10, "m")),
        ("minutes since 2030-01-01 01:30:00 +01:00", np.timedelta64(-45, "s")),
    ],
)
def test_dates(shared, units, step):
    dates = list(np.datetime64("2030-01-01") + np.arange(4) * step)
    options = {"attrs": {"time": {"units": units}} if units else None}
    options["descending"] = step < np.timedelta64(0, "s")
    series = hs.Series(shared, **options)
    for date in dates:
        series.append(date, {})
    assert series.times == hs.Series(shared).times == dates
    with pytest.raises(ValueError, match="follows 20(29|30)-.*call rewind"):
        series.append(dates[-1], {})
    if RANK == 0:
        errors = joined(shared).time.values - np.array(dates)
        assert abs(errors).max() <= np.timedelta64(2000 if units else 0, "ns")
    hs.Series(shared, **options).append(dates[2], {})
    assert series.times == dates[:3]
    series.rewind(dates[0].astype("M8[ns]"))
    assert series.times == dates[:1]
    with pytest.raises(ValueError, match="are dates, such as 2030-01-01T00:00:00"):
        hs.Series(shared).append(0, {})
    series.rewind(np.inf if options["descending"] else -np.inf)
    assert series.times == []


@once
def test_dates_of_other_types_and_calendars(shared):
    import pandas

    east = datetime.timezone(datetime.timedelta(hours=2))
    dates = {
        "0800-03-01": np.datetime64("0800-03"),
        "2030-01-01": datetime.date(2030, 1, 1),
        "2030-01-01T01": datetime.datetime(2030, 1, 1, 3, tzinfo=east),
        "2030-01-01T02:00:00.000000001": pandas.Timestamp("2030-01-01 02:00:00.000000001"),
        "3000-01-01": np.array("3000-01-01", "M8[D]"),
    }
    series = hs.Series(shared)
    for date in dates.values():
        series.append(date, {})
    assert list(map(str, series.times)) == [
        str(np.datetime64(t) + np.timedelta64(0, "s")) for t in dates
    ]
    for attrs, message in (
        ({"units": "months since 2000-01-01"}, "dates need units such as"),
        ({"units": "days since 2000-01-01", "calendar": "noleap"}, "give the times as numbers"),
        ({"units": "days since 1-1-1", "calendar": "standard"}, "after 1582"),
    ):
        with pytest.raises(ValueError, match=message):
            hs.Series(shared, attrs={"time": attrs}).append(np.datetime64("2030"), {})
    if SIZE > 1:
        with pytest.raises(hs.RankError, match="disagree on time: 4000-01-01T"):
            series.append(np.datetime64("4000") + (RANK == LAST), {})
    assert len(series.times) == len(dates)


@once
@pytest.mark.parametrize("as_dates", [False, True])
def test_a_series_of_the_release_goes_on(shared, as_dates):
    if RANK == 0:
        shutil.copytree(DATA / "series-85ebb8f", shared, dirs_exist_ok=True)
    WORLD.Barrier()
    hours = np.array([0, 1.5, 3, 4.5], "f4")
    dates = np.datetime64("2000-01-01T00:00") + (60 * hours).astype(int)
    options = {"dims": ("y", "x"), "coords": {"x": np.arange(7.0)}}
    if not as_dates:
        options["attrs"] = {"time": {"units": "hours since 2000-01-01"}}
    times = list(dates if as_dates else hours)
    assert hs.Series(shared, **options).times == [0, 1.5]
    hs.Series(shared, **options).append(times[2], field(3))
    if RANK == 0:
        import xarray

        changing_defaults = warnings.catch_warnings(action="ignore", category=FutureWarning)
        with changing_defaults, xarray.open_mfdataset(f"{shared}/*.nc") as found:
            oracle.assert_same(found.u.values, FIELD + hours[:3, None, None])
    series = hs.Series(shared, static={"depth": FIELD}, **options)
    series.append(times[3], field(4.5))
    assert series.times == times
    if RANK == 0:
        found = joined(shared)
        assert np.array_equal(found.time, dates) and found.depth.dims == ("y", "x")
        oracle.assert_same(found.u.values, FIELD + hours[:, None, None])
    series.rewind(times[0])
    assert series.times == [0]
