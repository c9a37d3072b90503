"""The commands' work follows what a file holds, not what it declares; and odd flags."""

from fnmatch import fnmatchcase

import h5py
import pytest
from hypothesis import given
from hypothesis import strategies as st
from launching import code, succeed

from hpcshard.cli import main
from hpcshard.storage.contents import ContainerEntry
from hpcshard.storage.names import Finder

PLAN = "plan", "--shape", "8x8", "--mesh", "2", "--from", "S0", "--to", "R"


def test_vast_shapes_take_no_time_and_no_memory(tmp_path):
    with h5py.File(tmp_path / "empty.h5", "w") as file:
        file.create_dataset("x", (0, 1 << 57), "u1")
    with h5py.File(tmp_path / "sparse.h5", "w") as file:
        file.create_dataset("x", (1 << 24, 1 << 24), "u1", chunks=(8, 8))[-1, -1] = 1
        layout = h5py.VirtualLayout((1 << 24, 1 << 24), "u1")
        layout[:8, :8] = h5py.VirtualSource(file["x"])[:8, :8]
        file.create_virtual_dataset("y", layout)
    text = """
        import resource
        from hpcshard.cli import main
        hs.init()
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (400 << 20),) * 2)
        assert main(["verify", "empty.h5"]) == main(["verify", "sparse.h5"]) == 0
        assert main(["convert", "empty.h5", "a.h5"]) == main(["verify", "a.h5"]) == 0
        assert hs.load("a.h5")["x"].shape == (0, 1 << 57)
        assert main(["convert", "sparse.h5", "b.h5"]) == 1
    """
    assert "but the disk has" in succeed(None, *code(text), cwd=tmp_path)


def test_verify_reads_the_chunks_that_a_sparse_dataset_has(tmp_path, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", (1 << 40,), "u1", chunks=(64,), compression="gzip")
        x.id.write_direct_chunk((1 << 39,), b"not gzip")
    assert main(["verify", str(tmp_path / "a.h5")]) == 1
    assert f"'x'[{1 << 39}:" in capsys.readouterr().out


@given(st.lists(st.text("ab/[*", max_size=4)), st.text("ab/*?[]!", max_size=5))
def test_patterns_find_what_fnmatch_finds(paths, pattern):
    glob = pattern.strip("/")
    expected = {
        (path,)
        for path in paths
        if path == glob
        or path.startswith(glob + "/")
        or fnmatchcase(path, glob)
        or fnmatchcase(path, glob + "/*")
    }
    assert Finder([ContainerEntry((path,), path) for path in paths]).find(pattern) == expected


def test_short_names_of_dtypes(capsys):
    assert main([*PLAN, "--dtype", "bf16", "--json"]) == 0
    assert '"bfloat16"' in capsys.readouterr().out


@pytest.mark.parametrize(
    "flag",
    ["--dtype=(2,", *(f"--{name}={'9' * 20}" for name in ("ranks-per-node", "ranks", "rank"))],
)
def test_a_bad_flag_is_one_line(flag, capsys):
    assert main([*PLAN, flag]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert flag.partition("=")[2] in line
