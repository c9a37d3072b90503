import json
import os
import shutil
import subprocess

import h5py
import numpy as np
import oracle
import pytest
import safetensors.numpy
from launching import EMULATOR, ROOT, code, launch, succeed

import hpcshard as hs
from hpcshard.cli import main

SAMPLE = ROOT / "tests" / "data" / "format-1.h5"
COMMAND = "-m", "hpcshard"


@pytest.fixture
def run(capsys):
    def run(*args, status=0):
        assert main(list(map(str, args))) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in args else out + err

    return run


def test_inspect(run):
    rows = [" ".join(line.split()) for line in run("inspect", SAMPLE).splitlines()]
    assert "model/w float32 (5, 6) 120 B [S(1, sections=(4, 2))] on (x=2) of ranks 0-1" in rows
    assert (
        "plan float32 (5, 6) plan from [S(1, sections=(4, 2))] to [S(0)] on (x=2) of ranks 0-1"
        in rows
    )
    items = {item["path"]: item for item in run("inspect", SAMPLE, "--json")["items"]}
    assert (items["model/b"]["layout"]["placements"], items["seed/1"]["value"]) == ("[S(0)]", 101)


def test_text_from_files_is_printed_as_text(run, tmp_path):
    name = "a\x1b[2J\n\u202e[bold]"
    safetensors.numpy.save_file({name: np.ones(1)}, tmp_path / "a")
    assert r"a\x1b[2J\n\u202e[bold]  float64" in run("inspect", tmp_path / "a")
    assert run("inspect", tmp_path / "a", "--json")["items"][0]["path"] == name
    assert run("inspect", tmp_path / name, status=1).count("\n") == 1


def test_verify_names_the_damage(run, tmp_path):
    assert "all checksums are right" in run("verify", SAMPLE)
    with h5py.File(path := shutil.copy(SAMPLE, tmp_path), "r+") as file:
        file["model/w"][2, 2] = -1
        del file["arrays/0"]
    assert "'model/w'[0:5, 0:6] is damaged" in run("verify", path, status=1)
    damage = run("verify", path, "--json", status=1)["damage"]
    assert [found["path"] for found in damage] == ["model/w", "arrays/0"]
    assert "no such file" in run("verify", tmp_path / "none", "--json", status=1)["error"]


def test_plan(run, tmp_path):
    args = "plan", "--shape", "(6, 4)", "--mesh", "x=2, y=-1", "--ranks", 4, "--from", "s(0) R"
    assert "3     [3:6, 0:4]  [0:6, 2:4]" in run(*args, "--to", "R, Shard(1)")
    found = run(*args, "--to", "S(1, sections=(2, 2))", "--to-mesh", "2@4", "--rank", 5, "--json")
    assert found["ranks"][0]["after"] == [[[0, 6], [1, 2]], [[0, 6], [3, 4]]]
    assert (found["rank_count"], found["ranks"][0]["bytes_received"]) == (6, 48)
    run(*args, "--to", "P", "--plot", tmp_path / "plan.png")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    huge = run(
        "plan", "--shape", "4096x4096x4096", "--mesh", "250x400", "--from", "S0,S1", "--to", "S0,S2"
    )
    assert "(6 of 100000 ranks are shown)" in huge


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--shape", "4.5"], "cannot read the shape"),
        (["--shape", "1,024"], "cannot read the shape"),
        (["--mesh", "x=2,y"], "cannot read the mesh"),
        (["--mesh", "x=-1"], "needs --ranks"),
        (["--to", "S7"], "at least 8 dimensions"),
        (["--dtype", "text"], "not a dtype"),
        (["--max-buffer-bytes", "lots"], "cannot read the size"),
        (["--rank", "9"], "neither mesh"),
    ],
)
def test_a_mistake_is_one_line(run, change, message):
    output = run(
        "plan", "--shape", "4", "--mesh", "2", "--from", "S0", "--to", "R", *change, status=1
    )
    assert output.startswith("hpcshard: error: ") and message in output and output.count("\n") == 1


def test_looking_at_files_and_plans_starts_no_mpi():
    text = f"""
        from hpcshard.cli import main
        assert main(["verify", "{SAMPLE}"]) == 0
        assert main("plan --shape 4 --mesh 2 --from S0 --to R".split()) == 0
        assert "mpi4py.MPI" not in sys.modules or not sys.modules["mpi4py.MPI"].Is_initialized()
    """
    succeed(None, *code(text))


def test_convert(tmp_path):
    whole = oracle.numbered((1100, 1500), "float32")
    np.save(tmp_path / "w.npy", np.asfortranarray(whole, ">f4"))
    args = "--mesh", "dp=2,mp=-1", "--place", "w=R, S(1, sections=(500, 1000))", "w.npy", "a.h5"
    assert succeed(4, *COMMAND, "convert", *args, cwd=tmp_path) == "a.h5: 1 array, 6.3 MiB\n"
    layout = hs.read_metadata(tmp_path / "a.h5")["w"].layout
    assert (layout.mesh.shape, layout.placements[1].sections) == ([2, 2], (500, 1000))
    succeed(3, *COMMAND, "convert", "a.h5", "b.safetensors", cwd=tmp_path)
    oracle.assert_same(safetensors.numpy.load_file(tmp_path / "b.safetensors")["w"], whole)

    status, output = launch(
        2, *COMMAND, "convert", "a.h5", "b.safetensors", "--place", "x=R", cwd=tmp_path
    )
    assert status and output.count("matches nothing") == 1
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "b.safetensors", "w.npy"]


@pytest.mark.parametrize("ranks", [1, 3])
def test_convert_arrays_of_many_stretches_among_small_ones(tmp_path, ranks):
    arrays = {f"small{k}": oracle.numbered((k, 3), "int16") for k in range(5)}
    arrays |= {"large": oracle.numbered((3, 2001, 1100)), "scalar": np.array(2.5)}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
        arrays["chunked"] = oracle.numbered((1500, 900), "float32")
        file.create_dataset("chunked", data=arrays["chunked"], chunks=(1500, 7))
    succeed(ranks, *COMMAND, "convert", "a.h5", "a.h5", cwd=tmp_path)
    succeed(ranks, *COMMAND, "convert", "a.h5", "b.safetensors", cwd=tmp_path)
    found = safetensors.numpy.load_file(tmp_path / "b.safetensors")
    assert found.keys() == arrays.keys()
    for name, whole in arrays.items():
        oracle.assert_same(found[name], whole)


@pytest.mark.emulator
def test_doctor(tmp_path):
    found = json.loads(succeed(2, *COMMAND, "doctor", "--json", env=EMULATOR, cwd=tmp_path))
    assert [found[name]["status"] for name in ("MPI", "launcher", "GPU", "exchange", "write")] == [
        "ok"
    ] * 5
    assert "pinned host memory" in found["CUDA-aware MPI"]["text"] and not os.listdir(tmp_path)
    status, output = launch(2, *COMMAND, "doctor", "--directory", tmp_path / "missing")
    assert status and "problem write" in output and "-> pass a --directory" in output
    status, output = launch(None, *COMMAND, "doctor", env={"SLURM_STEP_NUM_TASKS": "2"})
    assert status and "--mpi=pmix" in output


@pytest.mark.mpio
@pytest.mark.parametrize("driver", ["direct", "mpio"])
def test_hdf5s_own_tools_work_on_a_checkpoint(tmp_path, run, driver):
    text = f"""
        x = hs.shard_tensor(np.arange(6).reshape(2, 3), hs.create_mesh({{"x": 2}}), [hs.Shard(1)])
        hs.save("a.h5", {{"model": {{"w": x}}}}, driver="{driver}")
    """
    succeed(2, *code(text), cwd=tmp_path)
    dump = subprocess.check_output(["h5dump", "a.h5"], cwd=tmp_path, text=True, timeout=30)
    assert "(1,0): 3, 4, 5" in dump and '"placements": "[S(1)]"' in dump
    subprocess.check_call(
        ["h5repack", "-m", "1", "-f", "GZIP=1", "a.h5", "b.h5"], cwd=tmp_path, timeout=30
    )
    assert run("verify", tmp_path / "b.h5", "--json")["ok"]
