"""Writing a model as Hugging Face does: as one safetensors file, or as several and an index.

Either form replaces both. That takes several steps, and after each of them the folder has one whole
model. An index only ever names the files of one export. While a single file lies beside it, the
index names a hard link to that file, so it does not matter which of the two a reader prefers.
"""

import contextlib
import errno
import json
import os
from collections.abc import Sequence

from ..blocks import Block, Bytes, Location
from ..contents import ArrayEntry, Contents
from ..disk.draft import Draft, Pieces, quietly, sync_folder
from ..disk.lustre import default_striping
from ..extras import Extras
from .model_files import ModelFiles
from .safetensors import SafetensorsReader, SafetensorsSink, dotted_name

_DEFAULT_FILE_BYTES = 5 * 10**9
_NO_LINKS = errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV


class _ModelSink(SafetensorsSink):
    """What the two forms share."""

    def __init__(self, path: str, contents: Contents, extras: Extras) -> None:
        super().__init__(path, encoded := extras.all_encoded(contents), extras)
        self.contents, self._arrays = contents, encoded.arrays
        self._model = ModelFiles(path)

    def _index(self, paths: list[str], parts: Sequence[Sequence[ArrayEntry]]) -> Draft:
        """Draft an index that puts each list of arrays into one of these files."""
        files = zip(map(os.path.basename, paths), parts, strict=True)
        index = {
            "metadata": {"total_size": sum(entry.nbytes for arrays in parts for entry in arrays)},
            "weight_map": {dotted_name(entry): name for name, arrays in files for entry in arrays},
        }
        draft = self.enter_context(Draft(self._model.index, mode=self._mode))
        draft.create()
        draft.write([(0, json.dumps(index, indent=2, sort_keys=True).encode() + b"\n")])
        draft.sync()
        return draft

    def _index_links(self, files: list[str], parts: Sequence[Sequence[ArrayEntry]]) -> set[str]:
        """Commit an index of new hard links to some files. Return those, if there can be any."""
        links = self._model.part_paths(len(files), unique=True)
        with contextlib.ExitStack() as on_failure:
            index = self._index(links, parts)
            try:
                for file, link in zip(files, links, strict=True):
                    os.link(file, link, follow_symlinks=False)
                    on_failure.callback(quietly, os.unlink, link)
            except OSError as error:
                if error.errno not in _NO_LINKS:
                    raise
                return set()
            sync_folder(self._model.folder)
            on_failure.pop_all()
        index.commit()
        return set(links)

    def _unlink(self, path: str) -> None:
        os.unlink(path)
        sync_folder(self._model.folder)


class SingleFileSink(_ModelSink):
    """Writes one file, and removes the index of that name with its files."""

    def create(self) -> str:
        self._mode = self._model.mode()
        return super().create()

    def commit(self) -> None:
        model = self._model
        old = model.old_parts()
        if os.path.isfile(model.index):
            if os.path.isfile(model.single):  # the old model, for transformers
                self._unlink(model.index)
            else:
                old |= self._index_links([self._draft.path], [self._arrays])
        super().commit()
        if os.path.isfile(model.index):
            self._unlink(model.index)
        # The single file may be a symbolic link to one of them.
        model.remove({path for path in old if os.path.realpath(path) != self._draft.target})

    def _lay_out(self, alignment: int) -> tuple[int, Pieces, list[int]]:
        return self._lay_out_file(self._arrays)


class IndexSink(_ModelSink):
    """Writes the files. A link among them is replaced, as its target may be in a cache."""

    takes = ("attrs", "max_file_bytes")

    def __init__(self, path: str, contents: Contents, extras: Extras) -> None:
        super().__init__(path, contents, extras)
        self._parts = _split(self._arrays, extras.max_file_bytes or _DEFAULT_FILE_BYTES)
        self._paths = self._model.part_paths(len(self._parts))

    def create(self) -> str:
        self._model.check_unshared([*self._paths, self._model.single])
        self._mode = self._model.mode()
        self._draft = self._index(self._paths, self._parts)
        self._drafts, places, striping = [], [], default_striping(self._model.folder)
        for path, arrays in zip(self._paths, self._parts, strict=True):
            size, pieces, offsets = self._lay_out_file(arrays)
            draft = self.enter_context(Draft(path, self._draft.path, self._mode))
            draft.create(striping, size)
            draft.reserve(size)
            draft.write(pieces)
            draft.release()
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
        """The headers are durable since `create`, and the data since `finish`."""

    def commit(self) -> None:
        model = self._model
        old = model.old_parts() | self._single_file_to_index()
        if any(map(os.path.lexists, self._paths)):  # the index may name them
            links = self._index_links([draft.path for draft in self._drafts], self._parts)
            if not links:
                self._take_unique_names()
            old |= links
        for draft in self._drafts:
            draft.commit()
        self._draft.commit()
        if os.path.isfile(model.single):
            self._unlink(model.single)
        model.remove(old.difference(self._paths))

    def _single_file_to_index(self) -> set[str]:
        """Turn an old single file into an index of one hard link. Return that, if it was made."""
        path = self._model.single
        try:
            if not os.path.isfile(path):
                return set()
            with SafetensorsReader(path) as reader:
                reader.scan(reader.hold(path), thorough=False)
        except OSError:  # it is no model that a reader could take
            return set()
        if links := self._index_links([path], [reader.contents.arrays]):
            self._unlink(path)
        return links

    def _take_unique_names(self) -> None:
        """Without hard links, the files cannot pass from one set of names to another at once."""
        self._paths = self._model.part_paths(len(self._parts), unique=True)
        self._draft = self._index(self._paths, self._parts)
        for draft, path in zip(self._drafts, self._paths, strict=True):
            draft.target = path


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
