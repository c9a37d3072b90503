"""A forked child has a copy of its parent's MPI, but it is no rank, and must not act as one."""

import contextlib
import os
import sys

from .abort import tell
from .hooks import AfterExitHandlers, ExitStatus


def end_without_mpi() -> None:
    """Have this child end after its exit handlers, before mpi4py finalizes MPI.

    That call cannot be cancelled, and would hang or crash the parent.
    """
    status, hooks = ExitStatus(), contextlib.ExitStack()
    hooks.enter_context(status.watching())
    earlier_error = getattr(sys, "last_value", None)

    def end() -> None:
        code = status.get()
        hooks.close()
        if code is None and getattr(sys, "last_value", None) is earlier_error:
            tell(
                "a forked child of a rank has to end with sys.exit(status) or os._exit(status); "
                "this one raised SystemExit in another way, so its status is taken to be 1"
            )
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):  # a closed stream
                stream.flush()
        os._exit(1 if code is None else code)

    AfterExitHandlers(end)
