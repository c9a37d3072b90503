"""The process belongs to the user's program: what hpcshard changes in it, and for how long."""

from launching import code, succeed


def test_importing_changes_nothing():
    text = """
import atexit, logging, signal, sys, threading, warnings
import numpy  # it adds warnings filters, as logging adds an exit handler

def state():
    hooks = sys.exit, sys.excepthook, sys.unraisablehook, threading.excepthook, warnings.showwarning
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return hooks, handlers, atexit._ncallbacks(), list(warnings.filters), threading.enumerate()

before = state()
import hpcshard, hpcshard.cli
print(state() == before)
"""
    assert succeed(None, "-c", text) == "True\n"


def test_hooks_last_as_long_as_the_job():
    text = """
        from mpi4py import MPI
        before = sys.exit, threading.excepthook
        hs.init()
        assert sys.exit is not before[0] and threading.excepthook is not before[1]
        ours = sys.excepthook
        sys.excepthook = theirs = lambda *args: ours(*args)
        MPI.Finalize()
        assert (sys.exit, threading.excepthook) == before and sys.excepthook is theirs
        sys.excepthook(KeyError, KeyError("only printed"), None)
    """
    assert succeed(2, *code(text)).count("only printed") == 2
