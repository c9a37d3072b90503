"""Decoding and casting, block by block, on the rank that has read and verified the block."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...layout.dtypes import DType
from ...layout.values import Shape
from ...plan.boxes import block_shape
from ...plan.regions import slices
from ...storage.blocks import Block, Bytes, Location, blocks_of
from ...storage.contents import BLOCK_BYTES, ArrayEntry
from ...storage.files import CheckpointError
from ...storage.reader import Reader
from ..moving.block_moves import Selection
from ..moving.ranks import FileRanks
from .casting import cast, first_rounded
from .decoding import Packing

_LARGEST_BLOCK = 2 * BLOCK_BYTES  # of converted values, which may be wider than the stored ones
_AT_ONCE = 1 << 16  # elements, so that the temporary arrays stay in the cache


class MisfitError(ValueError):
    """A dtype cannot hold a value. The file is sound, so an older checkpoint would not help."""


class _Conversion(NamedTuple):
    stored: ArrayEntry
    packing: Packing | None
    wanted: list[range]
    """Along each axis. What lies elsewhere need not fit the new dtype."""


class ConvertingReader(Reader):
    """Shows some of another reader's arrays as if they were stored with other values."""

    def __init__(self, source: Reader) -> None:
        super().__init__(source.path)
        self.contents, self.locations = source.contents, dict(source.locations)
        self._source = source
        self._conversions: dict[str, _Conversion] = {}
        self._latest: tuple[str, Block, NDArray[Any]] | None = None
        self._misfit = ""

    def scan(self, file: BinaryIO, thorough: bool) -> None:
        """The source has done that."""

    def convert(
        self, entry: ArrayEntry, packing: Packing | None, dtype: DType, selection: Selection
    ) -> ArrayEntry:
        """Have a part of an array decoded and cast; return the entry by which to read it."""
        if packing is None and dtype == entry.dtype:
            self.locations[entry.path] = self._source.locations[entry.path]
            return entry
        wanted = [s if isinstance(s, range) else range(s, s + 1) for s in selection]
        self._conversions[entry.path] = _Conversion(entry, packing, wanted)
        self.locations[entry.path] = Location()
        return entry._replace(dtype=dtype, block=_smaller_block(entry, dtype))

    def read(self, entry: ArrayEntry, block: Block, data: Bytes, *, verify: bool = True) -> None:
        if entry.path not in self._conversions:
            return self._source.read(entry, block, data, verify=verify)
        stored, packing, wanted = self._conversions[entry.path]
        out = self.locations[entry.path].values(entry, block, data)
        for source in _blocks_under(block, stored):
            here = [_within(*axis) for axis in zip(wanted, *block, strict=True)]
            here = [_within(*axis) for axis in zip(here, *source, strict=True)]
            old = self._stored_values(stored, source, verify)[_index(here, source)]
            new = out[_index(here, block)]
            for piece in blocks_of(old.shape, block_shape(old.shape, _AT_ONCE)):
                with np.errstate(all="ignore"):  # a warning would come on one rank only
                    self._convert(entry.path, packing, old[slices(*piece)], new[slices(*piece)])
            del old  # before the next block is read

    @contextlib.contextmanager
    def checking(self, ranks: FileRanks) -> Iterator[None]:
        """Around all ranks' reads: raise `MisfitError` on all if any has lost a value."""
        try:
            yield
        except CheckpointError:
            if self._conversions:
                fresh = FileRanks(ranks.group, ranks.operation, ranks.path)  # that has not failed
                if problem := max(fresh.pool({"misfit": self._misfit})["misfit"]):
                    raise MisfitError(problem) from None
            raise

    def _convert(
        self, path: str, packing: Packing | None, stored: NDArray[Any], out: NDArray[Any]
    ) -> None:
        values = packing.decode(stored) if packing else stored
        if packing and packing.may_round:
            lost = first_rounded(stored.astype(packing.meant), values)
            if lost is not None:
                self._fail(
                    f"{path!r} has a fill value, so it is decoded to {values.dtype}, which would "
                    f"round its integer {lost}; load it with decode=False, or leave it out "
                    "with keys"
                )
        if values.dtype == out.dtype:
            out[...] = values
        elif (lost := cast(values, out)) is not None:
            self._fail(
                f"{path!r} has the value {lost}, which {out.dtype} cannot hold; give it a target "
                f"of a dtype that can, such as {values.dtype.name}"
            )

    def _fail(self, problem: str) -> None:
        """Stop the reading as damage would, so that the block reaches no target."""
        self._misfit = problem
        raise CheckpointError(problem)

    def _stored_values(self, entry: ArrayEntry, block: Block, verify: bool) -> NDArray[Any]:
        """Read a stored block, unless it was the last one."""
        if self._latest is None or self._latest[:2] != (entry.path, block):
            self._latest = None
            raw = np.empty(math.prod(block.shape) * entry.dtype.itemsize, np.uint8)
            self._source.read(entry, block, raw, verify=verify)
            values = self._source.locations[entry.path].values(entry, block, raw)
            self._latest = entry.path, block, values
        return self._latest[2]


def _smaller_block(entry: ArrayEntry, dtype: DType) -> Shape:
    """Cut blocks that grow too large in a dtype, so that the parts of each follow one another."""
    most = max(_LARGEST_BLOCK, math.prod(entry.block) * entry.dtype.itemsize) // dtype.itemsize
    axis = max((k for k, count in enumerate(entry.grid) if count > 1), default=0)
    outer, inner = entry.block[:axis], entry.block[axis:]
    return outer + block_shape(inner, most // math.prod(outer))


def _blocks_under(block: Block, entry: ArrayEntry) -> Iterator[Block]:
    """Yield the blocks of an entry that have some of a box."""
    corner = tuple(at - at % step for at, step in zip(block.start, entry.block, strict=True))
    extent = tuple(at + n - first for at, n, first in zip(*block, corner, strict=True))
    for found in blocks_of(extent, entry.block, corner):
        yield Block(found.start, entry.block).within(entry.shape)


def _within(indices: range, start: int, length: int) -> range:
    """Keep the indices that lie in a range of an axis."""
    first, stop = (
        max(-((indices.start - at) // indices.step), 0) for at in (start, start + length)
    )
    return indices[first:stop]


def _index(box: list[range], block: Block) -> tuple[Any, ...]:
    """Return where some of an array's elements are in a block that has them."""
    pairs = zip(box, block.start, strict=True)
    return *(slice(r.start - at, r.stop - at, r.step) if r else slice(0) for r, at in pairs), ...
