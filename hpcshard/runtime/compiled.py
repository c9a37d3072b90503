"""Whether this process uses the compiled core."""

from typing import Any


class _Core:
    def __init__(self) -> None:
        self.module: Any = None
        """hpcshard._core; None if NumPy does its work, and MPI carries all host bytes."""
        self.missing = ""
        """Why there is no ``module``."""
        try:
            import hpcshard._core as module
        except ModuleNotFoundError:
            self.missing = "it was not built; install a C++ compiler, then hpcshard again"
        except ImportError as error:
            self.missing = f"it does not load: {error}"
        else:
            self.module = module

    def turn_off(self, reason: str) -> None:
        """Do without it from now on."""
        self.module, self.missing = None, reason

    def __str__(self) -> str:
        return "compiled" if self.module else f"numpy ({self.missing})"


CORE = _Core()
