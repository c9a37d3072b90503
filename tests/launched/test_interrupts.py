"""After Ctrl-C a job can still save, whatever call a rank was waiting in."""

import h5py
import pytest
from launching import code, succeed


@pytest.mark.parametrize("others", ["skip the calls", "make the calls"])
def test_a_save_after_an_interrupt_while_one_rank_waited(tmp_path, others):
    text = f"""
        mesh, rank = hs.create_mesh({{"x": -1}}), hs.get_rank()
        x = hs.shard_tensor(np.arange(9.0), mesh, [hs.Shard(0)])
        calls = [
            lambda: hs.all_reduce(np.ones(3)),
            lambda: hs.all_reduce(np.ones(1 << 20)),
            lambda: hs.create_mesh({{"x": -1}}),
            lambda: x @ x,
            lambda: hs.save("never.h5", [x]),
        ][: 5 if {others!r} == "skip the calls" else 2]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for number, call in enumerate(calls):
            try:
                if rank == 0:
                    signal.setitimer(signal.ITIMER_REAL, 0.3)
                    call()
                while not os.path.exists(f"interrupted-{{number}}"):
                    time.sleep(0.01)
                if {others!r} == "make the calls":
                    call()
            except KeyboardInterrupt:
                open(f"interrupted-{{number}}", "w").close()
            hs.save("state.h5", {{"x": x + number}}, async_op=number == 1).wait()
        print(number) if rank == 0 else None
    """
    last = int(succeed(3, *code(text), cwd=tmp_path))
    with h5py.File(tmp_path / "state.h5") as file:
        assert file["x"][()].tolist() == list(range(last, last + 9))
    assert not (tmp_path / "never.h5").exists()
