"""h5py, imported at its first use: a parallel build starts MPI when it is imported."""

from typing import Any


class _LazyH5py:
    def __getattr__(self, name: str) -> Any:
        import h5py

        return getattr(h5py, name)


h5py = _LazyH5py()
