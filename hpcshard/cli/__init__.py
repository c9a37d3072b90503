"""The ``hpcshard`` command."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..runtime.job import Job
from ..runtime.process.library import start_only_on_request
from . import convert, doctor, files, plan
from .output import complain, say_json


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    start_only_on_request()
    parser = argparse.ArgumentParser(
        prog="hpcshard", description="Distributed tensors for MPI jobs."
    )
    parser.add_argument("--version", action="version", version=f"hpcshard {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, run, add_arguments in (
        ("doctor", doctor.doctor, doctor.add_arguments),
        ("inspect", files.inspect, files.add_arguments),
        ("verify", files.verify, files.add_arguments),
        ("plan", plan.plan, plan.add_arguments),
        ("convert", convert.convert, convert.add_arguments),
    ):
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON, for scripts")
        command.set_defaults(run=run)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _once(f"warning: {message}")
            status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as head, has seen enough
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (OSError, ValueError, TypeError, RuntimeError, MemoryError) as error:
        _once(f"error: {error}", {"ok": False, "error": str(error)} if args.json else None)
        return 1
    return status


def _once(message: str, for_scripts: object = None) -> None:
    """In a job every rank gets the same error, so one says it."""
    job = Job.current
    if job is None or job.rank == 0:
        complain(f"hpcshard: {message}")
        if for_scripts:
            say_json(for_scripts)
