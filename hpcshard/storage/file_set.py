"""The files that a call reads or changes, to tell which calls have to keep their order."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from .weights.model_files import INDEX_SUFFIX, SUFFIX

_MODEL = re.compile(
    rf"(.*)({re.escape(SUFFIX)}|{re.escape(INDEX_SUFFIX)})", re.IGNORECASE | re.DOTALL
)


class FileSet(NamedTuple):
    """A file, and those beside it whose names match ``others``. None of them has to exist."""

    path: str
    others: re.Pattern[str] | None = None

    def overlaps(self, other: FileSet) -> bool:
        """Tell whether two sets have a file in common, under any name that symbolic links give."""
        return any(
            folder == theirs and (name == their_name or self._has(their_name) or other._has(name))
            for folder, name in self._places()
            for theirs, their_name in other._places()
        )

    def _has(self, name: str) -> bool:
        return bool(self.others and self.others.fullmatch(name))

    def _places(self) -> set[tuple[str, str]]:
        folder, name = os.path.split(self.path)
        return {(os.path.realpath(folder), name), os.path.split(os.path.realpath(self.path))}


def files_written(path: str) -> FileSet:
    """Return what a save or an export changes. In safetensors that is the model in both forms."""
    if not (model := _MODEL.fullmatch(os.path.basename(path))):
        return FileSet(path)
    part = r"(\.export-[0-9a-f]+)?(-\d+-of-\d+)?"
    return FileSet(path, re.compile(rf"{re.escape(model[1])}{part}(?i:\.safetensors(\..*json)?)"))


def files_read(path: str) -> FileSet:
    """Return what a load looks at. In a folder that is every model."""
    return FileSet(os.path.join(path, SUFFIX), _MODEL) if os.path.isdir(path) else FileSet(path)
