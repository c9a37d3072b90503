"""Exports as xarray, ncdump and VTK see them, and exports that are killed."""

import json
import os
import random
import signal
import subprocess
import time

import netCDF4
import numpy as np
import oracle
import pytest
import safetensors.numpy
from launching import code, finish, launch, start, succeed

WHOLE = oracle.numbered((4, 5, 6), "float32")
WRITING = """
    whole = np.arange(120, dtype="f4").reshape(4, 5, 6)
    u = hs.shard_tensor(whole, hs.create_mesh({"x": -1}), [hs.Shard(1)])
    described = {
        "dims": {"*": ("z", "y", "x")},
        "coords": {"z": np.arange(4.0), "y": np.arange(5.0) / 2, "x": np.arange(6.0) / 4},
        "compression": sys.argv[1] or None,
    }
    attrs = {"u": {"units": "m s-1", "_FillValue": 0}, "/": {"title": "a test"}}
    hs.export("a.nc", {"u": u, "wet": u > 9, "step": 3}, attrs=attrs, **described)
    hs.export("bare.nc", {"u": u}, compression=described["compression"])
    hs.export("complex.nc", {"c": u * 1j, "none": np.empty((0, 2))}, **described)
    attrs["time"] = {"units": "hours since 2000-01-01"}
    for hours in ((0, 1, 2, 3), (2, 10)):
        series = hs.Series("out", attrs=attrs, **described)
        for hour in hours:
            series.append(hour, {"u": u + hour}, async_op=True)
"""


@pytest.fixture(scope="module", params=["", "gzip"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    succeed(3, *code(WRITING), request.param, cwd=folder)
    return folder


@pytest.mark.peer
def test_xarray(folder):
    import xarray

    with xarray.open_dataset(folder / "a.nc") as found:
        assert (found.u.dims, found.u.units, found.title) == (("z", "y", "x"), "m s-1", "a test")
        oracle.assert_same(found.u.values, np.where(WHOLE, WHOLE, np.float32("nan")))
        oracle.assert_same(found.wet.values, WHOLE > 9)
        assert found.u.sel(z=1, y=0.5, x=0.25) == WHOLE[1, 1, 1]
    with xarray.open_dataset(folder / "complex.nc", auto_complex=True) as found:
        oracle.assert_same(found.c.values, WHOLE * 1j)
        assert found["none"].shape == (0, 2)
    with xarray.open_mfdataset(str(folder / "out" / "*.nc"), mask_and_scale=False) as found:
        hours = np.array([0, 1, 2, 10])
        assert np.array_equal(found.time, np.datetime64("2000-01-01T00") + hours)
        assert (found.u.dims, found.x.dims) == (("time", "z", "y", "x"), ("x",))
        assert np.array_equal(found.u, WHOLE + hours[:, None, None, None])


@pytest.mark.peer
def test_ncdump(folder):
    def dumped(*arguments):
        return subprocess.check_output(["ncdump", *arguments], cwd=folder, text=True)

    assert dumped("-k", "a.nc") == "netCDF-4\n"
    text = dumped("a.nc")
    for line in ("y = 5 ;", "float u(z, y, x) ;", 'u:units = "m s-1" ;', "_FillValue = 0.f ;"):
        assert line in text
    assert "114, 115, 116, 117, 118, 119 ;" in text and "group" not in text
    assert "float u(dim_0, dim_1, dim_2) ;" in dumped("bare.nc")
    assert "{0, 119} ;" in dumped("complex.nc")
    assert 'time = "2000-01-01 10" ;' in dumped("-t", "out/time-000000003.nc")


@pytest.mark.peer
def test_vtk(folder):
    """In a process of its own, since the reader aborts on what it dislikes."""
    text = """
        from vtkmodules.util.numpy_support import vtk_to_numpy
        from vtkmodules.vtkIONetCDF import vtkNetCDFCFReader
        for name, shift in (("a.nc", 0), ("bare.nc", 0), ("out/time-000000003.nc", 10)):
            reader = vtkNetCDFCFReader()
            reader.SetFileName(name)
            reader.UpdateMetaData()
            reader.SetVariableArrayStatus("step", 0)
            reader.Update()
            grid = reader.GetOutput()
            values = vtk_to_numpy(grid.GetPointData().GetArray("u"))
            assert np.array_equal(values, np.arange(120) + shift), name
            assert grid.GetDimensions() == (6, 5, 4), name
            assert name == "bare.nc" or grid.GetSpacing() == (0.25, 0.5, 1), name
    """
    assert succeed(None, *code(text), cwd=folder) == ""


APPENDING = """
    mesh, series = hs.create_mesh({"x": -1}), hs.Series(".", compression=sys.argv[1] or None)
    first = len(series.times[:-2])
    for step in range(first, first + int(sys.argv[2])):
        u = hs.fromfunction(lambda i, j: i * 1500 + j + step, mesh, [hs.Shard(1)], (500, 1500))
        series.append(step, {"u": u}, async_op=step % 2)
        if step == first + 2:
            os.write(1, f"{os.getpid()} {first}\\n".encode())
"""


def test_a_kill_leaves_every_earlier_time_whole(tmp_path):
    rng, torn = random.Random(0), 0
    for kills, compression in enumerate(("", "gzip") * 20):
        if kills >= 4 and torn:
            break
        job = start(2, *code(APPENDING), compression, 10**6, cwd=tmp_path)
        reports = [list(map(int, job.stdout.readline().split())) for _ in range(2)]
        time.sleep(rng.uniform(0.02, 0.1))
        pid, first = rng.choice(reports)
        os.kill(pid, signal.SIGKILL)
        assert finish(job, 20)[0] != 0
        torn += bool(list(tmp_path.glob(".*.tmp")))
        paths = sorted(tmp_path.glob("time-*.nc"))
        assert len(paths) >= first + 2
        for step, path in enumerate(paths):
            with netCDF4.Dataset(path) as file:
                assert file["time"][...].tolist() == [step]
                assert np.array_equal(file["u"][...], oracle.numbered((1, 500, 1500)) + step)
    assert torn, "no kill hit an append"
    succeed(2, *code(APPENDING), "", 4, cwd=tmp_path)
    assert not list(tmp_path.glob(".*"))


EXPORTING = """
    import errno, itertools, shutil

    def export(version, files):
        state = hs.load(f"{version}/model.safetensors")
        most = sum(x.nbytes for x in state.values()) // files + 64 if files else None
        name = "live/model.safetensors" + ".index.json" * bool(files)
        hs.export(name, state, max_file_bytes=most)

    steps, changes = itertools.count(), ("os.rename", "os.link", "os.remove")
    os.makedirs("live", exist_ok=True)
"""
KILLING = """
    def die_at_the_step(event, arguments):
        if event in changes and next(steps) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    old, new, last = map(int, sys.argv[1:])
    export("old", old)
    print(len(os.listdir("live")), flush=True)
    sys.addaudithook(die_at_the_step)
    export("new", new)
"""
COPYING = """
    def copy_the_folder(event, arguments=()):
        if case and event in changes:
            shutil.copytree("live", f"states/{case}/{next(steps):03}")
        if event == "os.link" and "without links" in sys.argv:
            raise OSError(errno.ENOTSUP, "as on a file system that has none")

    case = None
    sys.addaudithook(copy_the_folder)
    for old, new in itertools.product((0, 1, 2), repeat=2):
        export("old", old)
        case = f"{old} to {new} files"
        export("new", new)
        copy_the_folder(changes[0])
        case = None
"""


def two_models(folder):
    for value, version in enumerate(("old", "new")):
        (folder / version).mkdir()
        weights = {key: np.full(100, value) for key in "abcd"}
        safetensors.numpy.save_file(weights, folder / version / "model.safetensors")


def is_new(folder):
    """Read a model as transformers does, and check that it is all old or all new."""
    names = ["model.safetensors"]
    if not (folder / names[0]).exists():
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        names = set(index["weight_map"].values())
    items = [item for name in names for item in safetensors.numpy.load_file(folder / name).items()]
    assert sorted(key for key, _ in items) == list("abcd")
    (value,) = np.unique([array for _, array in items])
    return bool(value)


def check_states(folder, is_new):
    """Each replacement goes from the old model to the new one, with nothing else between."""
    cases = list((folder / "states").iterdir())
    assert len(cases) == 9
    for case in cases:
        found = list(map(is_new, sorted(case.iterdir())))
        assert found == sorted(found) and (found[0], found[-1]) == (False, True), case


@pytest.mark.parametrize(("old", "new"), [(0, 1), (1, 0)], ids=["to an index", "to one file"])
def test_a_killed_export_leaves_one_model_and_the_next_tidies_up(tmp_path, old, new):
    """The process dies before each link, rename and removal in turn, until the model is new."""
    two_models(tmp_path)
    found = []
    while found.count(True) < 2:
        status, output = launch(
            None, *code(EXPORTING + KILLING), old, new, len(found), cwd=tmp_path
        )
        assert (status, output.split()[0]) == (-signal.SIGKILL, str(old + 1)), output
        found.append(is_new(tmp_path / "live"))
    assert found == sorted(found) and not found[1]


@pytest.mark.parametrize("links", ["with links", "without links"])
def test_every_step_of_a_replacement_leaves_one_model(tmp_path, links):
    two_models(tmp_path)
    succeed(None, *code(EXPORTING + COPYING), links, cwd=tmp_path)
    check_states(tmp_path, is_new)
    if links == "with links":
        reading = """
            import glob
            for state in sorted(glob.glob("states/*/*")):
                print(*np.unique([x.local for x in hs.load(state).values()]))
        """
        expected = [str(int(is_new(state))) for state in sorted(tmp_path.glob("states/*/*"))]
        assert succeed(None, *code(reading), cwd=tmp_path).splitlines() == expected


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
def test_transformers_loads_every_step_of_a_replacement(tmp_path):
    import torch
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    models = {version: GPT2Model(config).eval() for version in ("old", "new")}
    for version, model in models.items():
        model.save_pretrained(tmp_path / version)
    config.save_pretrained(tmp_path / "live")
    succeed(None, *code(EXPORTING + COPYING), cwd=tmp_path)
    words = torch.tensor([[1, 2, 3]])

    def loads_new(folder):
        found = GPT2Model.from_pretrained(folder)(words).last_hidden_state
        old, new = (torch.equal(found, m(words).last_hidden_state) for m in models.values())
        assert old != new
        return new

    check_states(tmp_path, loads_new)
