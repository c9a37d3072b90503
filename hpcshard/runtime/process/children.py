"""A child of a rank is no rank: it can ask about its parent, but must not start MPI in its name."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple, NoReturn

from . import environment

VARIABLE = "HPCSHARD_PARENT"
"""Describes the rank to a worker that imports the main module again, before it gets any pickle."""

_IMPORTED_BY = os.getpid()
_RANK_BESIDE = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}
_OF_LAUNCHERS = "PMI", "OMPI_COMM_WORLD", "OMPI_MCA_ess", "OMPI_MCA_orte", "SLURM_STEP"


class Parent(NamedTuple):
    """The rank whose child this process is. It stands in for the Job, and refuses all else."""

    rank: int
    size: int
    local_rank: int
    world_size: int

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # pickle looks for optional methods
            raise AttributeError(name)
        refuse()


known: Parent | None = None
"""What this process's children are to know, which a child has from its own parent."""


def refuse() -> NoReturn:
    """Keep a child from sending and receiving in its parent's name."""
    raise RuntimeError(
        "a child process of a rank cannot make communicating calls or wait for them; "
        "make the call in the rank itself, and hand the child plain arrays"
    )


def parent() -> Parent | None:
    """Return the rank whose child this process is; None in a rank or in a program of its own."""
    if os.getpid() == _IMPORTED_BY and not _is_worker():
        return None
    if known is not None:
        return known
    if text := os.environ.get(VARIABLE):
        return Parent(*map(int, text.split()))
    if launcher := environment.launcher():  # its job had not started yet
        _, variable, size = launcher
        rank = int(os.environ.get(_RANK_BESIDE[variable], 0))
        return Parent(rank, size, environment.local_rank() or 0, size)
    return None


def forget_launcher() -> None:
    """Let the child of a lone process start an MPI of its own, which must not claim to be it."""
    for name in [name for name in os.environ if name.startswith(_OF_LAUNCHERS)]:
        del os.environ[name]


def _is_worker() -> bool:
    """Tell whether multiprocessing has started this process, even while that is being set up."""
    module = sys.modules.get("multiprocessing")
    return (
        (module is not None and module.parent_process() is not None)
        or "--multiprocessing-fork" in sys.orig_argv
        or any("from multiprocessing.forkserver import main" in word for word in sys.orig_argv)
    )
