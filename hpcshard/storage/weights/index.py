"""Writing a model as Hugging Face does: numbered safetensors files, and an index of their arrays.

The index is the commit. Whenever it exists, the files that it names are all of one export.
"""

import contextlib
import errno
import json
import os
import re
import secrets

from ..blocks import Block, Bytes, Location
from ..contents import ArrayEntry, Contents
from ..disk.draft import Draft, quietly, sync_folder
from ..disk.lustre import default_striping
from ..extras import Extras
from .safetensors import SafetensorsSink, dotted_name

INDEX_SUFFIX = ".safetensors.index.json"

_DEFAULT_FILE_BYTES = 5 * 10**9
_NO_LINKS = errno.EPERM, errno.ENOTSUP, errno.ENOSYS


class IndexSink(SafetensorsSink):
    """Writes the files. A link among them is replaced, as its target may be in a cache."""

    takes = ("attrs", "max_file_bytes")

    def __init__(self, path: str, contents: Contents, extras: Extras) -> None:
        super().__init__(path, contents, extras)
        self._folder, self._stem = os.path.split(path[: -len(INDEX_SUFFIX)])
        self._parts = _split(contents.arrays, extras.max_file_bytes or _DEFAULT_FILE_BYTES)

    def create(self) -> str:
        self._draft = self._index(self._names())
        self._drafts, places, striping = [], [], default_striping(self._folder)
        for name, arrays in zip(self._names(), self._parts, strict=True):
            size, pieces, offsets = self._lay_out_file(arrays)
            draft = self.enter_context(Draft(os.path.join(self._folder, name), self.path))
            draft.create(striping, size)
            draft.reserve(size)
            draft.write(pieces)
            self._drafts.append(draft)
            places.append((draft.path, offsets))
        return json.dumps([places, bool(striping)])

    def open(self, created: str) -> None:
        places, self._on_lustre = json.loads(created)
        for arrays, (temporary, offsets) in zip(self._parts, places, strict=True):
            for entry, offset in zip(arrays, offsets, strict=True):
                self.locations[entry.path] = Location(offset, file=temporary)

    def write(self, entry: ArrayEntry, block: Block, encoded: Bytes) -> None:
        temporary = self.locations[entry.path].file
        if temporary and (self._file is None or temporary != self.temporary):
            self._close_file()  # blocks come nearly in the order of the files
            self._open_file(temporary)
        super().write(entry, block, encoded)

    def seal(self, notes: bytes) -> None:
        for draft in self._drafts:
            draft.sync()

    def commit(self) -> None:
        if any(os.path.lexists(draft.target) for draft in self._drafts):
            self._release_names()
        for draft in self._drafts:
            draft.commit()
        self._draft.commit()
        ours = re.escape(self._stem) + r"-\d{5,}-of-\d{5,}(\.[0-9a-f]{12})?\.safetensors"
        for name in set(os.listdir(self._folder)).difference(self._names()):
            if re.fullmatch(ours, name):
                quietly(os.unlink, os.path.join(self._folder, name))

    def _names(self, mark: str = "") -> list[str]:
        count = len(self._parts)
        return [
            f"{self._stem}-{number:05d}-of-{count:05d}{mark}.safetensors"
            for number in range(1, count + 1)
        ]

    def _index(self, names: list[str]) -> Draft:
        """Draft an index that gives the files these names."""
        parts = zip(names, self._parts, strict=True)
        index = {
            "metadata": {"total_size": sum(entry.nbytes for entry in self.contents.arrays)},
            "weight_map": {dotted_name(entry): name for name, arrays in parts for entry in arrays},
        }
        draft = self.enter_context(Draft(self.path))
        draft.create()
        draft.write([(0, json.dumps(index, indent=2, sort_keys=True).encode() + b"\n")])
        draft.sync()
        return draft

    def _release_names(self) -> None:
        """Have the index name no file that is about to be replaced, as that takes several steps.

        For that moment it names the new files by second names, or is gone if they can have none.
        """
        names = self._names(f".{secrets.token_hex(6)}")
        with contextlib.ExitStack() as on_failure:
            index = self._index(names)
            try:
                for draft, name in zip(self._drafts, names, strict=True):
                    os.link(draft.path, link := os.path.join(self._folder, name))
                    on_failure.callback(quietly, os.unlink, link)
            except OSError as error:
                if error.errno not in _NO_LINKS:
                    raise
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.path)
                sync_folder(self._folder)
                return
            sync_folder(self._folder)
            on_failure.pop_all()
        index.commit()


def _split(arrays: list[ArrayEntry], most: int) -> list[list[ArrayEntry]]:
    """Fill files in order. An array is never cut, so a larger one has a file to itself."""
    parts: list[list[ArrayEntry]] = []
    used = 0
    for entry in arrays:
        if not parts or used + entry.nbytes > most:
            parts.append([])
            used = 0
        parts[-1].append(entry)
        used += entry.nbytes
    return parts
