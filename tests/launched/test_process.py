"""The process belongs to the user's program: what hpcshard changes in it, and for how long."""

import h5py
import pytest
from launching import code, launch, succeed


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


def test_a_forked_child_is_no_rank(tmp_path):
    text = """
        import atexit, multiprocessing
        from mpi4py import MPI
        hooks = sys.excepthook, threading.excepthook
        rank = hs.get_rank()
        pending = hs.barrier(async_op=True) if rank else None
        refused = [
            "hs.all_reduce(np.ones(3))",
            "hs.barrier(MPI.COMM_WORLD, async_op=True)",
            "hs.send(np.ones(3), 0)",
            "hs.save('child.h5', {})",
            "hs.save('child.h5', {}, async_op=True)",
            "hs.load('child.h5')",
            "pending.wait()",
        ]
        endings = {
            "sys.exit(0)": 0,
            "sys.exit(3)": 3,
            "1 / 0": 1,
            "raise SystemExit(3)": 1,
            "threading.Thread(target=lambda: 1 / 0).start(); sys.exit()": 0,
            "atexit.register(print, 'its own handler'); sys.exit()": 0,
            "assert (sys.excepthook, threading.excepthook) == hooks; sys.exit()": 0,
            "sys.exit(hs.get_rank() + 4)": 5,
            "os.wait() if os.fork() else sys.exit(2); sys.exit(6)": 6,
            **dict.fromkeys(refused, 1),
        }
        if rank:
            for statement, status in endings.items():
                if os.fork() == 0:
                    exec(statement)
                    os._exit(99)
                assert os.waitstatus_to_exitcode(os.wait()[1]) == status, statement
            worker = multiprocessing.get_context("fork").Process(target=sys.exit, args=[7])
            worker.start()
            worker.join()
            assert worker.exitcode == 7
            if os.fork() == 0:
                rank = None
            else:
                assert os.wait()[1] == 0
        if rank is not None:
            MPI.COMM_WORLD.Barrier()  # until here the task cannot finish
            pending.wait() if rank else hs.barrier()
            hs.save("a.h5", {})
    """
    output = succeed(2, *code(text), cwd=tmp_path)
    assert output.count("of a rank cannot make communicating") == 7
    assert output.count("its own handler") == output.count("status is taken to be 1") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]


def test_the_child_of_a_lone_process_may_use_files(tmp_path):
    text = """
        hs.save("a.h5", {"x": np.arange(3)})
        if os.fork() == 0:
            sys.exit(int(hs.load("a.h5")["x"].sum()))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
    """
    succeed(None, *code(text), cwd=tmp_path)


def test_exit_raises_a_plain_system_exit_and_only_an_uncaught_one_counts():
    """Each child ends with the status that hpcshard has worked out, by the same means as a rank."""
    endings = {
        "try: sys.exit(3)\nexcept SystemExit as e: assert type(e) is SystemExit and e.code == 3": 0,
        "try: sys.exit(3)\nexcept SystemExit as e: e.code = 0; raise": 0,
        "try: sys.exit(0)\nexcept SystemExit as e: e.code = 4; raise e": 4,
        "try: sys.exit(3)\nexcept SystemExit: raise": 3,
        "try: sys.exit(3)\nexcept SystemExit: sys.exit(5)": 5,
        "try: sys.exit(3)\nexcept SystemExit: raise SystemExit": 1,  # unknown, and not 3
        "try: sys.exit(3)\nexcept KeyError: pass": 3,
        "try: sys.exit(3)\nfinally: time.time()": 3,
        "with open(os.devnull): sys.exit(3)": 3,
        "sys.exit(256)": 0,
    }
    text = "hs.init()\nif hs.get_rank(): sys.exit()\nchild = None\n"
    for number, status in enumerate(endings.values()):
        text += f"if child is None and os.fork() == 0: child = {number}\n"
        text += f"if child is None: assert os.wait()[1] >> 8 == {status}, {number}\n"
    for number, ending in enumerate(endings):
        text += f"if child == {number}:\n    " + ending.replace("\n", "\n    ") + "\n"
    succeed(2, *code(text))


@pytest.mark.parametrize(
    ("ranks", "earlier"),
    [(None, "pass"), (2, "pass"), (2, "hs.init()"), (2, "hs.save('b.h5', {})")],
)
def test_a_save_from_an_exit_handler(ranks, earlier, tmp_path):
    text = f"""
        import atexit
        atexit.register(hs.save, "a.h5", dict(x=np.arange(3), name="last"))
        {earlier}
    """
    assert succeed(ranks, *code(text), cwd=tmp_path) == ""
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["x"][()].tolist() == [0, 1, 2]


def test_an_abort_is_shown_despite_the_capture_of_pytest(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import hpcshard as hs\n"
        "def test_it(capfd):\n"
        "    assert hs.get_rank() == 0\n"
        "    hs.barrier()\n"
    )
    plain = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    status, output = launch(
        2, "-m", "pytest", "-q", "-p", "pytest_hpcshard", cwd=tmp_path, env=plain
    )
    assert status and "barrier waits for rank 1, which has exited" in output, output
