"""h5py, imported at its first use: a parallel build starts MPI when it is imported."""

import sys
from typing import Any

from ...runtime.process.hooks import AfterExitHandlers, python_is_exiting


class _LazyH5py:
    def __getattr__(self, name: str) -> Any:
        too_late = python_is_exiting() and "h5py" not in sys.modules
        import h5py

        if too_late:  # for h5py's own exit handler, without which HDF5 crashes as the process ends
            AfterExitHandlers(h5py._conv.unregister_converters)
        setattr(self, name, found := getattr(h5py, name))
        return found


h5py = _LazyH5py()
