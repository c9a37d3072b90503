"""What a manager notes in a step's file: HDF5 attributes of the root, which no state includes."""

from pathlib import Path
from typing import NamedTuple

from ..storage.extras import TEXT, Attribute, Extras
from ..storage.files import CheckpointError, check_regular, reason
from ..storage.hdf5.foreign import Datasets


class StepAttrs(NamedTuple):
    """The attributes of one file. Each is optional."""

    metric: float | None = None
    supersedes: tuple[int, ...] = ()
    """The lower steps of another run that its save was to set aside."""

    def as_extras(self) -> Extras:
        """Describe them to a sink."""
        attrs = {} if self.metric is None else {"metric": Attribute("float64", self.metric)}
        if self.supersedes:  # as text, since steps may have any size
            attrs["supersedes"] = Attribute(TEXT, " ".join(map(str, self.supersedes)))
        return Extras(attrs={"": attrs})


class StepAttrsCache:
    """Reads each file only once, for as long as it stays the same."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[tuple[int, ...], StepAttrs]] = {}

    def of(self, path: Path) -> StepAttrs:
        """Return a file's attributes, or raise CheckpointError."""
        try:
            status = path.stat()
            stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if path not in self._known or self._known[path][0] != stamp:
                self._known[path] = stamp, _read(str(path))
        except Exception as error:  # HDF5 meets damage in many ways
            message = f"cannot read the metric of {str(path)!r}: {reason(error)}"
            raise CheckpointError(message) from error
        return self._known[path][1]

    def forget(self, path: Path) -> None:
        """Drop what is known of a file that is gone."""
        self._known.pop(path, None)


def _read(path: str) -> StepAttrs:
    check_regular(path)
    with Datasets(path) as datasets:
        attrs = datasets.file.attrs  # its get() would take a damaged attribute for a missing one
        found = {name: attrs[name] for name in StepAttrs._fields if name in attrs}
    metric = float(found["metric"]) if "metric" in found else None
    return StepAttrs(metric, tuple(map(int, found.get("supersedes", "").split())))
