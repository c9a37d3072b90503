"""An HDF5 file's metadata, built in memory around the places where its data will go."""

import bisect
import functools
import io
import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...layout.values import Shape
from ..disk.draft import Pieces
from ..extras import TEXT, Attribute
from .library import h5py

_PAGE = 4096
_WORTH_ALIGNING = 16  # times the alignment, so that the gaps stay a small part of the file


class SparseImage(io.RawIOBase):
    """A file in memory that keeps only the pages written to.

    HDF5 recovers badly from a failed write, so it never gets to make one.
    """

    def __init__(self) -> None:
        self.size = self._at = 0
        self._pages: dict[int, bytearray] = {}
        self._blank = np.empty(0, np.uint8)
        self.skipped: list[tuple[int, int]] = []
        """The offset and the length of each `blank` that HDF5 has written."""

    def blank(self, length: int) -> Any:
        """Return a stand-in for data, of which a write only notes the place."""
        if length > len(self._blank):
            self._blank = np.empty(2 * length, np.uint8)
        return self._blank[:length]

    def around(self, holes: list[tuple[int, int]]) -> Pieces:
        """Return the written pages, but for some ranges, each given as offset and length.

        On NFS, zeros that one node has cached would later replace what another has written there.
        """
        pieces, written, at = [], sorted(self._pages), 0
        for start, length in [*sorted(hole for hole in holes if hole[1]), (self.size, 0)]:
            first, stop = (
                bisect.bisect_left(written, n) for n in (at // _PAGE, -(-start // _PAGE))
            )
            # The numbers of adjacent pages are all as far ahead of their places in the list.
            for _, run in itertools.groupby(range(first, stop), lambda k: written[k] - k):
                pages = [written[k] for k in run]
                self.seek(begin := max(pages[0] * _PAGE, at))
                pieces.append((begin, self.read(min((pages[-1] + 1) * _PAGE, start) - begin)))
            at = start + length
        return pieces

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def truncate(self, size: int | None = None) -> int:
        self.size = self._at if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        if self._blank.size and np.may_share_memory(np.frombuffer(data, np.uint8), self._blank):
            self.skipped.append((self._at, done := len(data)))
            self._at += done
        else:
            done = self._transfer(memoryview(data), writing=True)
        self.size = max(self.size, self._at)
        return done

    def readinto(self, buffer: Any) -> int:
        return self._transfer(memoryview(buffer), writing=False)

    def _transfer(self, data: memoryview, *, writing: bool) -> int:
        data, done = data.cast("B"), 0
        while done < len(data):
            number, start = divmod(self._at + done, _PAGE)
            count = min(_PAGE - start, len(data) - done)
            page = self._pages.get(number) or bytearray(_PAGE)
            if writing:
                page[start : start + count] = data[done : done + count]
                self._pages[number] = page
            else:
                data[done : done + count] = page[start : start + count]
            done += count
        self._at += done
        return done


def new_file(image: SparseImage, alignment: int, *, track_order: bool = False) -> Any:
    """Start an HDF5 file in which large arrays begin at multiples of ``alignment``."""
    return h5py.File(
        image,
        "w",
        libver=("v108", "v108"),  # from then on metadata have checksums, and may be large
        alignment_threshold=_WORTH_ALIGNING * alignment,
        alignment_interval=alignment,
        track_order=track_order,
    )


class Maker:
    """Creates datasets and attributes. h5py's high level is several times slower."""

    def __init__(self, file: Any) -> None:
        h5d, h5p, h5s, h5t = h5py.h5d, h5py.h5p, h5py.h5s, h5py.h5t
        self.file = file.id
        self.link = h5p.create(h5p.LINK_CREATE)
        self.link.set_create_intermediate_group(True)
        self.link.set_char_encoding(h5t.CSET_UTF8)
        self.creation = h5p.create(h5p.DATASET_CREATE)
        """Makes a dataset whose place is fixed at once."""
        self.creation.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        self.creation.set_fill_time(h5d.FILL_TIME_NEVER)
        self.creation.set_obj_track_times(False)
        self._space = functools.cache(
            lambda shape: h5s.create_simple(shape) if shape else h5s.create(h5s.SCALAR)
        )

    def dataset(
        self, path: str, shape: Shape, kind: Any, creation: Any = None, *, unlimited: bool = False
    ) -> Any:
        """Create a dataset of the HDF5 type ``kind``, whose first axis may be unlimited."""
        space, creation = self._space(shape), creation or self.creation
        if unlimited:
            space = h5py.h5s.create_simple(shape, (h5py.h5s.UNLIMITED, *shape[1:]))
        return h5py.h5d.create(self.file, path.encode(), kind, space, creation, self.link)

    def annotate(self, node: Any, attrs: Mapping[str, Attribute]) -> None:
        """Give attributes to a dataset or a group."""
        for name, attribute in attrs.items():
            values = _values(attribute)
            kind, label = hdf5_type(values.dtype), name.encode(errors="surrogateescape")
            created = h5py.h5a.create(node, label, kind, self._space(values.shape))
            created.write(values, None if values.dtype == object else kind)


def hdf5_type(dtype: Any) -> Any:
    """Return the HDF5 type of a dtype."""
    if dtype.metadata:  # equal dtypes may differ in it
        return h5py.h5t.py_create(dtype, logical=True)
    return _plain_type(dtype)


@functools.lru_cache(maxsize=64)
def _plain_type(dtype: Any) -> Any:
    return h5py.h5t.py_create(dtype, logical=True)


def _values(attribute: Attribute) -> Any:
    if attribute.dtype != TEXT:
        return attribute.numbers()
    if isinstance(attribute.value, list):
        texts = [text.encode(errors="surrogateescape") for text in attribute.value]
        return np.array(texts, h5py.string_dtype())
    text = attribute.value.encode(errors="surrogateescape")
    # Of fixed length, so that HDF5's checksums cover it, and netCDF takes it for plain text.
    return np.array(text, None if text.isascii() else h5py.string_dtype("utf-8", len(text)))
