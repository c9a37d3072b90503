"""Striping, as far as it shows without Lustre: the layouts asked for, and the cut of the writes."""

import ctypes
import itertools
import json
import sys

import h5py
import numpy as np
import pytest
from launching import succeed

from hpcshard.cli.doctor import striping_in_words
from hpcshard.storage.contents import ContainerEntry, Contents, array_entry
from hpcshard.storage.disk.block_file import StripedFile
from hpcshard.storage.disk.draft import Draft
from hpcshard.storage.disk.lustre import Striping, file_system
from hpcshard.storage.extras import Extras
from hpcshard.storage.hdf5.native import NativeSink
from hpcshard.storage.hdf5.netcdf_sink import NetcdfSink

MIB = 1 << 20
V1, V3, COMPOSITE = 0x0BD10BD0, 0x0BD30BD0, 0x0BD60BD0


class LovUserMd(ctypes.Structure):
    """``struct lov_user_md_v3`` of lustre_user.h; version 1 ends before the pool's name."""

    _fields_ = (
        ("magic", ctypes.c_uint32),
        ("pattern", ctypes.c_uint32),
        ("object_id", ctypes.c_uint64),
        ("object_sequence", ctypes.c_uint64),
        ("stripe_size", ctypes.c_uint32),
        ("stripe_count", ctypes.c_uint16),
        ("stripe_offset", ctypes.c_int16),
        ("pool_name", ctypes.c_char * 16),
    )


def layout(magic, count, size=MIB, pool=b""):
    return bytes(LovUserMd(magic, 1, 0, 0, size, count, -1, pool))[: 32 if magic == V1 else None]


@pytest.mark.parametrize(
    ("default", "nbytes", "asked", "words"),
    [
        (layout(V1, 1), 127 * MIB, None, "1 MiB on 1 target; a large save takes"),
        (layout(V1, 0, 0), 128 * MIB, layout(V1, 2, 4 * MIB), "default size on the default number"),
        (layout(V1, 1), 1 << 50, layout(V1, 2000, 4 * MIB), "a target for each 64 MiB"),
        (layout(V3, 1, pool=b"ssd"), 1 << 30, layout(V3, 16, 4 * MIB, b"ssd"), "pool 'ssd'"),
        (layout(V1, 8), 1 << 40, None, "8 targets, which saves keep"),
        (layout(V1, 0xFFFF), 1 << 40, None, "all targets, which saves keep"),
        (COMPOSITE.to_bytes(4, sys.byteorder) + bytes(200), 1 << 40, None, "progressive"),
    ],
    ids=["small", "unset", "huge", "pool", "chosen", "all", "progressive"],
)
def test_the_layout_of_a_new_file(default, nbytes, asked, words):
    striping = Striping.from_bytes(default)
    wider = striping.widened(nbytes)
    assert (wider and wider.to_bytes()) == asked
    assert words in striping_in_words(striping)


def test_a_layout_that_is_refused_costs_no_file(tmp_path):
    with Draft(str(tmp_path / "a")) as draft:
        draft.create(Striping(), 1 << 30)
        draft.write([(0, b"data")])
        draft.commit()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"data"]


def test_the_last_and_innermost_mount_counts(tmp_path):
    (table := tmp_path / "mounts").write_text(
        "/dev/a / ext4 rw 0 0\nauto /my\\040scratch autofs rw 0 0\n"
        "mgs@tcp:/fs /my\\040scratch lustre rw 0 0\n/dev/b /my xfs rw 0 0\n"
    )
    folders = "/my scratch", "/my scratch/run", "/my scratchpad", "/my/x"
    assert [file_system(f, table) for f in folders] == ["lustre", "lustre", "ext4", "xfs"]


def test_only_the_ends_of_a_run_of_blocks_are_parts_of_stripes(tmp_path):
    data = np.random.default_rng(0).integers(1, 256, 22 * MIB, np.uint8)
    (path := tmp_path / "a").touch()
    edges, sizes = [100, 3 * MIB, 6 * MIB + 1, 7 * MIB, 17 * MIB, 21 * MIB + 5], []
    with StripedFile(str(path)) as file:
        for start, stop in itertools.pairwise(edges):
            file.write(data[start:stop], start)
            sizes.append(path.stat().st_size / MIB)
        file.write(data[:100], 0)
        file.write(data[edges[-1] :], edges[-1])
        file.sync()
    assert sizes == [0, 4, 4, 16, 20]
    assert path.read_bytes() == data.tobytes()


@pytest.mark.parametrize("sink", [NativeSink, NetcdfSink])
def test_large_arrays_begin_with_a_stripe(tmp_path, sink):
    shapes = {"a": (64 * MIB + 1,), "small": (5,), "b": (65 * MIB,)}
    arrays = [array_entry((n,), n, "array", s, np.dtype("u1")) for n, s in shapes.items()]
    contents = Contents("hpcshard", [ContainerEntry((), ""), *arrays])
    size, pieces, _ = sink("", contents, Extras())._lay_out(4 * MIB)
    assert sum(len(data) for _, data in pieces) < MIB // 8  # the gaps are not written
    with Draft(str(tmp_path / "a.h5")) as draft:
        draft.create()
        draft.resize(size)
        draft.write(pieces)
        draft.commit()
    with h5py.File(tmp_path / "a.h5") as file:
        assert [file[name].id.get_offset() % (4 * MIB) for name in "ab"] == [0, 0]


def test_doctor_names_the_file_system():
    found = json.loads(
        succeed(None, "-m", "hpcshard", "doctor", "--json", "--directory", "/dev/shm")
    )
    assert found["file system"]["text"].startswith("tmpfs at /dev/shm, ")
