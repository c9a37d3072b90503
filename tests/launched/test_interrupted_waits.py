"""A signal may come at any point of a wait."""

import pytest
from launching import code, succeed


def test_a_save_in_a_thread_follows_any_number_of_interrupts(tmp_path):
    text = """
        from mpi4py import MPI

        hs.barrier()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        if hs.get_rank() == 0:
            task = hs.barrier(async_op=True)
            for delay in [0.2] + [0.002] * 150:
                try:
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    task.wait()
                except KeyboardInterrupt:
                    pass
        MPI.COMM_WORLD.Barrier()
        if hs.get_rank() == 1:
            time.sleep(0.3)
            hs.barrier()
        hs.save("state.h5", {"x": np.ones(3)}, async_op=True).wait()
    """
    succeed(2, *code(text), cwd=tmp_path)


def test_a_handlers_call_advances_the_call_that_it_has_interrupted(tmp_path):
    text = """
        from mpi4py import MPI

        other = MPI.COMM_WORLD.Dup()
        hs.barrier()
        hs.barrier(other)
        signal.signal(signal.SIGALRM, lambda *_: hs.barrier(other))
        if hs.get_rank() == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            hs.all_reduce(np.ones(1 << 20))
        else:
            time.sleep(0.6)
            hs.all_reduce(np.ones(1 << 20))
            hs.barrier(other)
    """
    succeed(2, *code(text), cwd=tmp_path)


def test_an_interrupt_in_the_middle_of_an_opening_ends_the_job(tmp_path):
    text = """
        from hpcshard.runtime.opening import Openings

        if hs.get_rank() == 0:
            Openings._agree_on_tag = lambda *_: signal.default_int_handler(signal.SIGINT, None)
        try:
            hs.barrier()
        except KeyboardInterrupt:
            pass
    """
    with pytest.raises(AssertionError, match="the first call on a group broke off"):
        succeed(2, *code(text), cwd=tmp_path)
