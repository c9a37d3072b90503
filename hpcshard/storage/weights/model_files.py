"""The files that a model has in a folder: one safetensors file, or numbered ones and an index."""

import contextlib
import json
import os
import re
import secrets

from ..disk.draft import quietly
from ..files import CheckpointError, check_regular
from ..temporary import remove_leftovers

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"

_ANY_INDEX = re.compile(r"[^.].*\.safetensors\.index(\..+)?\.json", re.IGNORECASE)


class ModelFiles:
    """The model that the path of a single file or of an index names, in both forms."""

    def __init__(self, path: str) -> None:
        is_index = path.lower().endswith(INDEX_SUFFIX)
        stem = path[: -len(INDEX_SUFFIX if is_index else SUFFIX)]
        self.index = path if is_index else stem + INDEX_SUFFIX
        self.single = stem + SUFFIX if is_index else path
        self.folder, self._stem = os.path.split(stem)

    def part_paths(self, count: int, *, unique: bool = False) -> list[str]:
        """Name numbered files as Hugging Face does; or, if ``unique``, as no file is named yet."""
        stem = f"{self._stem}.export-{secrets.token_hex(6)}" if unique else self._stem
        names = (f"{stem}-{number:05d}-of-{count:05d}{SUFFIX}" for number in range(1, count + 1))
        return [os.path.join(self.folder, name) for name in names]

    def mode(self) -> int | None:
        """Return the permissions of the weights that are there, if there are any."""
        for path in (self.single, *sorted(self._named_by(self.index))):
            with contextlib.suppress(OSError):
                return check_regular(path)
        return None

    def old_parts(self) -> set[str]:
        """List the model's numbered files, with those that a killed export has left.

        An index may name any file, such as another model's. So the name has to fit too.
        """
        stem, named = re.escape(self._stem), self._named_by(self.index)
        ours = re.compile(stem + r"(\.export-[0-9a-f]{12})?-\d{5,}-of-\d{5,}\.safetensors")
        similar = re.compile(stem + r"(\.safetensors)?[-_]\d+-of-\d+(\.\w+)?\.safetensors")
        paths = {name: os.path.join(self.folder, name) for name in self._listing()}
        found = {
            path
            for name, path in paths.items()
            if ours.fullmatch(name) or (path in named and similar.fullmatch(name))
        }
        return found - self._shared().keys() if found else found

    def check_unshared(self, paths: list[str]) -> None:
        """Refuse to replace or remove a file that another model's index names."""
        if present := list(filter(os.path.lexists, paths)):
            shared = self._shared()
            for path in filter(shared.__contains__, present):
                raise CheckpointError(
                    f"it would replace {os.path.basename(path)!r}, which {shared[path]!r} names "
                    "too; remove that index, or choose another name or directory"
                )

    def remove(self, parts: set[str]) -> None:
        """Remove files that no index names any more, and the drafts of killed exports."""
        for path in parts:
            quietly(os.unlink, path)
        for path in (self.single, self.index):
            remove_leftovers(path)

    def _listing(self) -> list[str]:
        try:
            return os.listdir(self.folder)
        except (FileNotFoundError, PermissionError):  # creating a file tells whether that matters
            return []

    def _shared(self) -> dict[str, str]:
        """Return the files that the folder's other indexes name, each with one of those."""
        own = os.path.basename(self.index)
        others = [name for name in self._listing() if _ANY_INDEX.fullmatch(name) and name != own]
        paths = {name: os.path.join(self.folder, name) for name in others}
        return {
            part: name
            for name, path in paths.items()
            if not (os.path.islink(path) and os.path.basename(os.readlink(path)) == own)
            for part in self._named_by(path)
        }

    def _named_by(self, index: str) -> set[str]:
        """Return the files that an index names; none if it is missing or damaged."""
        try:
            check_regular(index)
            with open(index, "rb") as file:
                names = set(json.load(file)["weight_map"].values())
            return {os.path.join(self.folder, os.path.normpath(name)) for name in names}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return set()
