"""Damaged and absurd headers are refused quickly, in little memory."""

import contextlib
import io
import json
import random
import tracemalloc

import h5py
import numpy as np
import pytest
import safetensors.numpy

import hpcshard as hs
from hpcshard.storage.formats import reading


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def tensor(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


ABSURD = {
    "its header ends at byte": (2**62).to_bytes(8, "little") + b"{}",
    "nested too deeply": framed(b'{"a":' + b"[" * 100_000),
    "appears twice": framed(b'{"a":{},"a":{}}'),
    "no valid dtype, shape": framed({"a": tensor((2**60, 2**60))}, bytes(8)),
    "no valid dtype, shape and": framed({"a": tensor((-2, -1))}, bytes(8)),
    "which is not F32": framed({"a": tensor((3,))}, bytes(8)),
    "overlap others": framed({"a": tensor(), "b": tensor()}, bytes(8)),
    "truncated: its data end": framed({"a": tensor((2**40,), (0, 2**42))}, bytes(8)),
    "truncated: its data end at": npy(np.ones(9)).replace(b"(9,), }        ", b"(999999999,), }"),
    "the limit is 10000": b"\x93NUMPY\x02\x00\xff\xff\xff\xff{",
    "not one that tensors can have": npy(np.array([None])),
    "no weight_map": b'{"model_type": "gpt2"}',
    "header goes on after its 16 bytes": b"CDF\x01" + bytes(8) + b"\x7f\xff\xff\xff",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "not HDF5, netCDF, safetensors or .npy": b"a,b\n1,2\n",
    "it is not HDF5": b'```json\n{"weight_map": {}}',
}


@pytest.mark.parametrize("message", ABSURD)
def test_absurd_headers(tmp_path, message):
    (path := tmp_path / "file").write_bytes(ABSURD[message])
    tracemalloc.start()
    try:
        with pytest.raises(hs.CheckpointError, match=message):
            hs.read_metadata(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_hdf5_that_nests_too_deeply_or_multiplies_its_links(tmp_path):
    with h5py.File(tmp_path / "deep.h5", "w") as file:
        file["a/" * 70 + "x"] = 1
    with pytest.raises(hs.CheckpointError, match="more than 64 levels"):
        hs.read_metadata(tmp_path / "deep.h5")
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["a/" * 40 + "x"] = 1
        for depth in range(1, 40):
            file["a/" * depth + "b"] = file["a/" * depth + "a"]
    assert "a/" * 40 + "x" in hs.read_metadata(tmp_path / "links.h5")


@pytest.mark.parametrize("kind", ["safetensors", "index", "npy"])
def test_mutated_files_are_read_or_refused(tmp_path, kind):
    arrays = {"a": np.ones((2, 3), "float32"), "b": np.arange(4)}
    safetensors.numpy.save_file(arrays, tmp_path / "part", {"format": "pt"})
    original = {
        "safetensors": (tmp_path / "part").read_bytes(),
        "index": json.dumps({"weight_map": dict.fromkeys(arrays, "part")}).encode(),
        "npy": npy(np.asfortranarray(arrays["a"])),
    }[kind]
    rng, path, read = random.Random(kind), tmp_path / "file", 0
    words = [
        b"-1",
        b"1e99",
        b"null",
        b"true",
        b"[]",
        b"{}",
        b'""',
        b"9" * 30,
        b"\0",
        b"\xff",
        b" ",
        b"0",
        b"1",
    ]
    for _ in range(1500):
        data, at, word = bytearray(original), rng.randrange(len(original)), rng.choice(words)
        data[at : at + rng.choice([0, 1, len(word), len(word), 999])] = word
        path.write_bytes(data)
        with contextlib.suppress(hs.CheckpointError), reading(str(path)) as reader:
            assert list(reader.find_damage()) == []
            assert sum(entry.nbytes for entry in reader.contents.arrays) <= 56
            read += 1
    assert 0 < read < 1000
