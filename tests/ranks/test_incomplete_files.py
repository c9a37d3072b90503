"""HDF5 and netCDF-4 files that hold less than they declare, or keep their data elsewhere."""

import json
import os
import subprocess
import sys
import textwrap

import h5py
import numpy as np
import pytest
from job import RANK, S0, WORLD, check, check_tensor, line

import hpcshard as hs
from hpcshard.storage.formats import reading

pytestmark = pytest.mark.once

SIX = np.arange(1, 7)


def on_rank_0(write):
    """Run a function at once, before any rank goes on."""
    WORLD.Barrier()
    if RANK == 0:
        write()
    WORLD.Barrier()


def python_in(folder, text):
    """Write files in a process of their own, which keeps other HDF5s and filters out of this."""
    launchers = "PMI", "OMPI_", "HYDRA_", "HDF5_PLUGIN_PATH"  # netCDF4 sets that to its own
    env = {name: value for name, value in os.environ.items() if not name.startswith(launchers)}
    env |= {name: value for name, value in os.environ.items() if "RUN_AS_ROOT" in name}
    command = sys.executable, "-c", textwrap.dedent(text)
    on_rank_0(lambda: subprocess.run(command, cwd=folder, env=env, check=True))


def damage(path):
    with reading(str(path), thorough=True) as reader:
        return dict(reader.find_damage())


def virtual(file, name, source, inner, length=6):
    layout = h5py.VirtualLayout((length,), int)
    layout[:] = h5py.VirtualSource(source, inner, (length,))
    file.create_virtual_dataset(name, layout)


def growing(file, name, source, inner):
    """Map an unlimited run of pairs: from one source, or with %b from one source each."""
    target = h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,))
    target.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (2,), (2,))
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    taken = h5py.h5s.create_simple((2,)) if b"%b" in source else target
    plist.set_virtual(target, source, inner, taken)
    h5py.h5d.create(file.id, name, h5py.h5t.NATIVE_INT64, target, plist)


def test_what_was_never_written_is_zero(shared, driver):
    count = 1 << 20

    @on_rank_0
    def write():
        with h5py.File(shared / "a.h5", "w") as file:
            for name, stop in ("a", count), ("b", count), ("c", 1024):
                file.create_dataset(name, (count,), "f4", chunks=(1024,), fill_time="never")
                file[name][:stop] = 7
            file.create_dataset("d", (count,), "f4", fill_time="never")

    state = hs.load(shared / "a.h5", line(), [S0], driver=driver)
    check_tensor(state["c"], np.float32(7) * (np.arange(count) < 1024))
    check_tensor(state["d"], np.zeros(count, "f4"))


def test_data_that_are_not_there_are_an_error_and_spoil_nothing_else(shared):
    @on_rank_0
    def write():
        os.mkfifo(shared / "fifo")
        (shared / "text").write_text("not HDF5")
        with h5py.File(shared / "source.h5", "w") as file:
            file.update(short=SIX[:3], pipe=h5py.ExternalLink("fifo", "x"))
            virtual(file, "hollow", "gone.h5", "x")
            virtual(file, "back", ".", "forth")
            virtual(file, "forth", ".", "back")
        with h5py.File(shared / "a.h5", "w") as file:
            file.update(sound=SIX, link=h5py.ExternalLink("fifo", "x"))
            file.update(indirect=h5py.SoftLink("/link/y"), dead=h5py.ExternalLink("gone.h5", "x"))
            for name, source, inner in (
                ("lacking", "source.h5", "x"),
                ("own", ".", "x"),
                ("short", "source.h5", "short"),
                ("nested", "source.h5", "hollow"),
                ("text", "text", "x"),
                ("itself", ".", "itself"),
                ("circle", "source.h5", "back"),
                ("piped", "fifo", "x"),
                ("linked", "source.h5", "pipe"),
            ):
                virtual(file, name, source, inner)
            growing(file, b"waiting", b"fifo", b"x")
            for name in "gone", "text", "fifo":
                file.create_dataset(f"raw {name}", (6,), int, external=[(shared / name, 0, 48)])

    problems = {
        "lacking": "has no '/x'",
        "own": "has no '/x'",
        "short": r"has the shape \(3,\)",
        "nested": "'gone.h5' is missing",
        "text": "cannot open",
        "raw text": "ends before byte 48",
        "raw gone": "missing",
        "dead": "leads nowhere: there is no file 'gone.h5'",
        **dict.fromkeys(["itself", "circle"], "depends on itself"),
        **dict.fromkeys(["link", "indirect", "piped", "linked", "waiting"], "not a regular file"),
        "raw fifo": "not a regular file",
    }
    for name, message in problems.items():
        with pytest.raises(hs.CheckpointError, match=f"'{name}'.*{message}"):
            hs.load(shared / "a.h5", keys=[name])
    with pytest.raises(hs.CheckpointError, match="load the rest with keys"):
        hs.load(shared / "a.h5")
    assert damage(shared / "a.h5").keys() == problems.keys()
    check_tensor(hs.load(shared / "a.h5", keys=["sound"])["sound"], SIX)
    state = {"sound": np.zeros(6, int), "nested": np.zeros(6, int)}
    with pytest.raises(hs.CheckpointError, match="is missing"):
        hs.load_into(shared / "a.h5", state, keys=list(state))
    check(state["sound"], 0 * SIX)


def test_an_array_that_cannot_be_had_is_left_out_only_on_request(shared):
    @on_rank_0
    def write():
        with h5py.File(shared / "a.h5", "w") as file:
            file.update({"run1/u": SIX, "run2": h5py.ExternalLink("gone.h5", "/")})
            file["latest/u"] = h5py.SoftLink("/run2/u")
        header = {
            "b": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]},
            "w": {"dtype": "F4", "shape": [4], "data_offsets": [2, 4]},
        }
        text = json.dumps(header).encode()
        (shared / "a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + b"1234")

    path, state = shared / "a.h5", {"run1": {"u": 0 * SIX}}
    for keys in None, ["*/u"], ["run?/u"], ["run1", "run2/u"], ["latest"]:
        with pytest.raises(hs.CheckpointError, match="a link that leads nowhere"):
            hs.load(path, keys=keys)
    with pytest.raises(hs.CheckpointError, match="'run2'.*a link that leads nowhere"):
        hs.load_into(path, state | {"run2": {"u": 0 * SIX}}, strict=False)
    for options in {"keys": ["run1/*"]}, {"strict": False}, {"rename": {"run1/u": "run1/u"}.get}:
        check(hs.load_into(path, {"run1": {"u": 0 * SIX}}, **options)["run1"]["u"], SIX)

    with pytest.raises(hs.CheckpointError, match="'w'.*its dtype, 'F4'; load the rest with keys"):
        hs.load(shared / "a.safetensors")
    check_tensor(hs.load(shared / "a.safetensors", keys=["b"])["b"], np.frombuffer(b"12", "u1"))
    assert not damage(shared / "a.safetensors")


def test_sound_but_unusual_datasets(shared):
    @on_rank_0
    def write():
        SIX.tofile(shared / "raw")
        for name, values in ("100%", SIX), ("p0", SIX[:2]), ("p1", SIX[2:4]), ("caf\udce9", SIX):
            with h5py.File(shared / name, "w") as file:
                file["x"] = values
        with h5py.File(shared / "a.h5", "w") as file:
            file["plain"] = SIX
            virtual(file, "own", ".", "plain")
            virtual(file, "twice", ".", "own")
            virtual(file, "percent", "100%%", "x")
            virtual(file, "moved", "/where/it/was/p0", "x", 2)
            growing(file, b"numbered", b"p%b", b"x")
            growing(file, b"latin", b"caf\xe9", b"x")
            layout = h5py.VirtualLayout((6,), int)
            layout[:0] = h5py.VirtualSource("gone.h5", "x", (6,))[:0]
            layout[:2] = h5py.VirtualSource("p0", "x", (2,))
            file.create_virtual_dataset("gaps", layout, fillvalue=-1)
            file.create_dataset(
                "raw", (6,), int, external=[(shared / "raw", 0, h5py.h5f.UNLIMITED)]
            )
            file.create_dataset("vast", (1 << 40, 1 << 20), "u1", chunks=(8, 8))
            file.create_dataset("scale", data=SIX, maxshape=(None,)).make_scale()
            file.create_dataset("scaled", data=SIX[:2], maxshape=(None,))
            file["scaled"].dims[0].attach_scale(file["scale"])

    with pytest.raises(hs.CheckpointError, match="'vast'.*a tensor has at most"):
        hs.load(shared / "a.h5")
    state = hs.load(shared / "a.h5", line(), [S0], keys=["[!v]*"])
    expected = dict.fromkeys(["plain", "own", "twice", "percent", "latin", "raw", "scale"], SIX)
    expected |= {"moved": SIX[:2], "scaled": SIX[:2], "numbered": SIX[:4]}
    expected["gaps"] = [1, 2, -1, -1, -1, -1]
    assert state.keys() == expected.keys()
    for name, whole in expected.items():
        check_tensor(state[name], whole)
    assert not damage(shared / "a.h5")


def test_netcdf_variables_have_their_own_names_and_shapes(shared, driver):
    text = """
        import json, netCDF4
        with netCDF4.Dataset("a.nc", "w") as file:
            for name, length in dict(time=None, bare=None, two=None, x=2, n=2, lev=3).items():
                file.createDimension(name, length)
            new = file.createVariable
            new("time", "f8", ["time"])[:] = [1, 2, 3]
            new("u", "f4", ["time", "x"])[0] = [1, 2]
            new("off", "f4", ["time", "x"], fill_value=False)[0] = [1, 2]
            new("own", ">i2", ["x", "time"], fill_value=-5, endian="big")[:, 0] = [1, 2]
            new("never", "u8", ["time"])
            new("n", "i4", ["lev", "n"])[:] = 1
            new("few", "i1", ["bare"])[:] = [1]
            new("words", str, ["bare"])[3] = "last"
            new("two", "i4", ["two", "time"])[0, 0] = 1
            file.createGroup("g").createVariable("v", "f4", ["time"])[4] = 1
        with netCDF4.Dataset("a.nc") as file, open("a.json", "w") as out:
            file.set_auto_mask(False)
            found = {k: v[:].tolist() for k, v in file.variables.items() if k != "words"}
            json.dump(found, out)
    """
    python_in(shared, text)
    expected = json.loads((shared / "a.json").read_text())
    # netCDF 4.10 itself misplaces the padding of an axis that is not the first.
    expected["own"] = [[1, -5, -5, -5, -5], [2, -5, -5, -5, -5]]
    expected["two"] = [[1, -2147483647, -2147483647, -2147483647, -2147483647]]
    with pytest.warns(UserWarning, match="skipped 'words'"):
        state = hs.load(shared / "a.nc", line(), [S0], driver=driver, decode=False)
    assert state.keys() == {*expected, "g"} and state["u"].shape == (5, 2)
    for name, whole in expected.items():
        check_tensor(state[name], np.array(whole, state[name].dtype))
    part = hs.load(shared / "a.nc", keys=["own"], index={"own": np.s_[1, :3]}, driver=driver)
    check_tensor(part["own"], np.array([2, np.nan, np.nan], "f4"))
    assert not damage(shared / "a.nc")


def test_plugin_filters(shared, driver):
    text = """
        import h5py, hdf5plugin, numpy
        with h5py.File("a.h5", "w") as file:
            for name in "Zstd", "Blosc", "LZ4":
                options = getattr(hdf5plugin, name)()
                file.create_dataset(name, data=numpy.arange(600_000) // 99, **options)
    """
    python_in(shared, text)
    state = hs.load(shared / "a.h5", line(), [S0], driver=driver)
    for name in "Zstd", "Blosc", "LZ4":
        check_tensor(state[name], np.arange(600_000) // 99)


def test_a_filter_that_is_not_installed(shared):
    @on_rank_0
    def write():
        with h5py.File(shared / "a.h5", "w") as file:
            options = {"chunks": (6,), "compression": 499, "allow_unknown_filter": True}
            file.create_dataset("x", (6,), int, **options).id.write_direct_chunk((0,), b"packed")
            file.create_dataset("unfiltered", data=SIX, **options)

    with pytest.raises(hs.CheckpointError, match=r"filter 499.*pip install hdf5plugin"):
        hs.load(shared / "a.h5")
    check_tensor(hs.load(shared / "a.h5", keys=["unfiltered"])["unfiltered"], SIX)
