"""Finding the arrays whose replicas differ. Each rank hashes its own, and only checksums move."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import xxhash

from ..device.arrays import on_host
from ..device.base import Array
from ..layout.dtypes import DType
from ..layout.layout import Layout
from ..layout.mesh import ProcessMesh
from ..layout.placements import Replicate
from ..plan.boxes import block_shape, blocks
from ..plan.regions import slices
from ..runtime.ranks import Runs
from ..storage.contents import BLOCK_BYTES, Keys
from .moving.block_moves import Part
from .moving.ranks import FileRanks

_HOST_PIECE_BYTES = 1 << 20  # a piece that has to be copied is then hashed from the cache


class Comparison:
    """Compares the bits of replicas, whatever their strides, byte order and device.

    The hashing can be done bit by bit, while the disk is busy with the same arrays.
    """

    def __init__(
        self, ranks: FileRanks, parts: Mapping[Keys, Part], arrays: Mapping[Keys, Array]
    ) -> None:
        self._ranks, self._arrays = ranks, arrays
        self._parts = {keys: part for keys, part in parts.items() if _has_replicas(part.layout)}
        self.nbytes = sum(part.nbytes for part in self._parts.values())
        """The whole size of the arrays that have replicas. It is the same on all ranks."""
        self._mine: dict[tuple[int, str], list[Keys]] = defaultdict(list)
        for keys, part in self._parts.items():
            if holders := _holders(part.layout, ranks.group.rank):
                self._mine[holders].append(keys)
        self._checksums: dict[Keys, str] = {}
        self._hashing = self._hash_all()
        self._hashed_bytes = 0
        self._own_bytes = sum(arrays[keys].nbytes for held in self._mine.values() for keys in held)

    def advance(self, fraction: float) -> None:
        """Go on until this fraction of the rank's replicas is hashed. No communication."""
        with self._ranks.collective_errors():
            while self._hashed_bytes < fraction * self._own_bytes:
                if (nbytes := next(self._hashing, None)) is None:
                    return
                self._hashed_bytes += nbytes

    def finish(self) -> dict[Keys, Runs]:
        """Return, for each array that differs, the ranks unlike their first replica. Collective."""
        if not self.nbytes:
            return {}
        ranks, summaries = self._ranks, {}
        with ranks.collective_errors():
            for _ in self._hashing:
                pass
            for (_, name), held in self._mine.items():
                joined = "".join(self._checksums[keys] for keys in held)
                summaries[name] = xxhash.xxh3_128_hexdigest(joined.encode())
        suspect = {name for name, texts in ranks.pool(summaries).items() if len(texts) > 1}
        return self._compare_one_by_one(suspect) if suspect else {}

    def _hash_all(self) -> Iterator[int]:
        """Hash each array in the order of its memory, which needs no transposing copy."""
        for keys in (keys for held in self._mine.values() for keys in held):
            array, axes = self._arrays[keys], []
            if not array.flags.c_contiguous:
                axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
                array = array.transpose(axes)
            state = xxhash.xxh3_64(bytes(axes) if axes != sorted(axes) else b"")
            for piece in _pieces(array, self._parts[keys].entry.dtype):
                state.update(piece)
                yield piece.nbytes
            self._checksums[keys] = state.hexdigest()

    def _checksum_in_c_order(self, keys: Keys) -> str:
        if self._arrays[keys].flags.c_contiguous:
            return self._checksums[keys]
        return checksum_of(self._arrays[keys], self._parts[keys].entry.dtype)

    def _compare_one_by_one(self, suspect: set[str]) -> dict[Keys, Runs]:
        """Have the first of some replicas tell its checksums, and the others say which differ."""
        ranks, own = self._ranks, {}
        with ranks.collective_errors():
            for (first, name), held in self._mine.items():
                if name in suspect:
                    own[first, name] = list(map(self._checksum_in_c_order, held))
        rank = ranks.group.rank
        told = ranks.pool({name: json.dumps(own[r, name]) for r, name in own if r == rank})
        numbers, unlike = {keys: str(k) for k, keys in enumerate(self._parts)}, dict[str, str]()
        for (first, name), checksums in own.items():
            rows = zip(self._mine[first, name], checksums, json.loads(*told[name]), strict=True)
            unlike |= {numbers[keys]: "" for keys, ours, theirs in rows if ours != theirs}
        found = ranks.pool(unlike)
        return {keys: found[number][""] for keys, number in numbers.items() if number in found}


def checksum_of(array: Array, dtype: DType) -> str:
    """Hash an array's values, whatever its strides, byte order and device."""
    state = xxhash.xxh3_64()
    for piece in _pieces(array, dtype):
        state.update(piece)
    return state.hexdigest()


def replicated_dims(layout: Layout) -> list[int]:
    """List the mesh dimensions along which several ranks hold the same part, or the same term."""
    pairs = enumerate(zip(layout.placements, layout.mesh.shape, strict=True))
    return [dim for dim, (p, size) in pairs if isinstance(p, Replicate) and size > 1]


def first_replicas(layout: Layout) -> Layout:
    """Return the layout on just those ranks that come first along each replicated dimension."""
    dims, mesh = replicated_dims(layout), layout.mesh
    index = tuple(slice(1 if dim in dims else None) for dim in range(mesh.ndim))
    return Layout(layout.shape, ProcessMesh(mesh.mesh[index], mesh.dim_names), layout.placements)


@functools.lru_cache(maxsize=1024)
def _has_replicas(layout: Layout) -> bool:
    return bool(replicated_dims(layout))


@functools.lru_cache(maxsize=1024)
def _holders(layout: Layout, rank: int) -> tuple[int, str] | None:
    """Return the first of the ranks that hold what ``rank`` holds, and a name for them all."""
    if (coordinate := layout.mesh.coordinate(rank)) is None:
        return None
    dims = replicated_dims(layout)
    index = tuple(slice(None) if dim in dims else at for dim, at in enumerate(coordinate))
    holders = layout.mesh.mesh[index].astype("<i8")
    return int(holders.flat[0]), xxhash.xxh3_64_hexdigest(holders.tobytes())


def _pieces(array: Array, dtype: DType) -> Iterator[memoryview]:
    """Yield an array's bytes in C order and the host's byte order; where it can, without a copy."""
    most = (_HOST_PIECE_BYTES if isinstance(array, np.ndarray) else BLOCK_BYTES) // dtype.itemsize
    pieces = [array] if 0 < array.size <= most else _cut(array, most)
    for piece in pieces:
        yield np.ascontiguousarray(on_host(piece, dtype), dtype).view(np.uint8).data


def _cut(array: Array, most: int) -> Iterator[Array]:
    for corner, shape in blocks(array.shape, block_shape(array.shape, most)):
        yield array[slices(corner, shape)]
