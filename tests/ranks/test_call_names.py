"""Errors and traces name the function that the user called, whatever does its work."""

import re

import numpy as np
import pytest
from job import LAST, RANK, S0, SIZE, WORLD, R, line, ranks

import hpcshard as hs
import hpcshard.paddle as dist

pytestmark = [ranks(2), pytest.mark.once]


def one(dtype):
    return np.ones(1, dtype)


def whole(dtype):
    return np.ones(SIZE, dtype)


def each(dtype):
    return [one(dtype) for _ in range(SIZE)]


def at_root(dtype):
    return None if RANK else each(dtype)


def tensor(dtype):
    return hs.zeros(SIZE, line(), [S0], dtype=dtype)


# Each takes a dtype, in which the ranks can be made to differ.
COLLECTIVES = {
    hs.all_reduce: lambda t: (one(t),),
    hs.reduce: lambda t: (one(t), 0),
    hs.broadcast: lambda t: (one(t), 0),
    hs.reduce_scatter_single: lambda t: (one(t), whole(t)),
    hs.reduce_scatter_tensor: lambda t: (one(t), whole(t)),
    hs.all_gather_single: lambda t: (whole(t), one(t)),
    hs.all_gather_into_tensor: lambda t: (whole(t), one(t)),
    hs.all_to_all_single: lambda t: (whole(t), whole(t)),
    hs.reduce_scatter: lambda t: (one(t), each(t)),
    hs.all_gather: lambda t: (each(t), one(t)),
    hs.all_to_all: lambda t: (each(t), each(t)),
    hs.gather: lambda t: (one(t), at_root(t)),
    hs.scatter: lambda t: (one(t), at_root(t)),
    hs.migrate: lambda t: (one(t), [0]),
}
PADDLES = [
    (dist.all_reduce, COLLECTIVES[hs.all_reduce]),
    (dist.reduce, COLLECTIVES[hs.reduce]),
    (dist.broadcast, COLLECTIVES[hs.broadcast]),
    (dist.reduce_scatter, COLLECTIVES[hs.reduce_scatter]),
    (dist.reduce_scatter, COLLECTIVES[hs.reduce_scatter_single]),
    (dist.all_gather, COLLECTIVES[hs.all_gather]),
    (dist.all_gather, COLLECTIVES[hs.all_gather_single]),
    (dist.alltoall, COLLECTIVES[hs.all_to_all]),
    (dist.alltoall_single, COLLECTIVES[hs.all_to_all_single]),
    (dist.gather, COLLECTIVES[hs.gather]),
    (dist.scatter, COLLECTIVES[hs.scatter]),
]
WITH_TASKS = [
    *((function, args, {"async_op": True}) for function, args in COLLECTIVES.items()),
    *((function, args, {"sync_op": False}) for function, args in PADDLES),
]
ON_TENSORS = [
    (hs.reshard, lambda t: (tensor(t), line(), [R])),
    (hs.reshard_many, lambda t: ({"x": tensor(t)}, {"x": (line(), [R])})),
    (hs.unshard_dtensor, lambda t: (tensor(t),)),
    (hs.exchange_halo, lambda t: (tensor(t), 1)),
    (hs.dtensor_from_local, lambda t: (one(t), line(), [S0])),
    (hs.matmul, lambda t: (tensor(t), tensor(t))),
    (dist.reshard, lambda t: (tensor(t), line(), [R])),
    (dist.unshard_dtensor, lambda t: (tensor(t),)),
    (dist.dtensor_from_local, lambda t: (one(t), line(), [S0])),
]
ODD = "float32" if RANK == LAST else "float64"


def named(value):
    return getattr(value, "__name__", "").replace("<lambda>", "")


def refusal(name, text=""):
    return pytest.raises(hs.RankError, match=f"^{re.escape(name)}: {text}")


def check_against_a_barrier(name, call):
    """All ranks read the name, also those that have made another call."""
    with refusal("barrier" if RANK == LAST else name, f"ranks disagree on operation: {name} on"):
        hs.barrier() if RANK == LAST else call()


@pytest.mark.parametrize(
    ("function", "args"), [*COLLECTIVES.items(), *PADDLES, *ON_TENSORS], ids=named
)
def test_a_blocking_call(function, args):
    name = function.__name__
    for _ in range(2):  # the second time, the call is a repeated one on all ranks but the last
        with refusal(name, "ranks disagree"):
            function(*args(ODD))
        check_against_a_barrier(name, lambda: function(*args("float64")))
        function(*args("float64"))


@pytest.mark.parametrize(("function", "args", "as_task"), WITH_TASKS, ids=named)
def test_a_task_a_bad_argument_and_a_trace(function, args, as_task):
    name = function.__name__
    task = function(*args(ODD), **as_task)
    with refusal(name, "ranks disagree on"):
        task.wait()
    with refusal(name, f"rank {LAST} failed"):
        function(*args(object if RANK == LAST else "float64"))
    with hs.trace() as calls:
        if RANK == 0:
            task = function(*args("float64"), **as_task)
            with pytest.raises(TimeoutError, match=f"^{name} has not ended"):
                task.wait(0)
        WORLD.Barrier()
        task.wait() if RANK == 0 else function(*args("float64"))
    assert [call.name for call in calls] == [name]


def test_a_task_keeps_its_name_while_a_call_of_another_name_advances_it():
    task = hs.all_gather_single(whole(ODD), one(ODD), async_op=True)
    hs.all_gather_into_tensor(whole(int), one(int))
    with refusal("all_gather_single"):
        task.wait()


def test_ranks_may_spell_one_call_differently():
    gather = [hs.all_gather_single, hs.all_gather_into_tensor, dist.all_gather][RANK % 3]
    gather(found := whole(int), np.array([RANK]))
    assert found.tolist() == list(range(SIZE))
    with refusal(gather.__name__, "ranks disagree on dtype"):
        gather(whole(ODD), one(ODD))


@pytest.mark.parametrize("receive", [hs.recv, dist.recv, dist.irecv], ids=named)
def test_messages(receive):
    sending = dist.isend(one("int8"), (RANK + 1) % SIZE)
    with refusal(receive.__name__, r"rank \d+ sent int8"):
        receive(one("int16"), (RANK - 1) % SIZE).wait()
    sending.wait()
    with pytest.raises(TypeError, match="^irecv needs src"):
        dist.irecv(one("int8"))


def test_other_calls():
    with refusal("shard_op", "ranks disagree on dtype"):
        hs.shard_op(lambda x: x.astype(ODD), line())(tensor("float64"))
    with refusal("all_reduce"):  # the user's own call within one of ours
        hs.shard_op(lambda x: hs.all_reduce(one(ODD)), line())(tensor("float64"))
    with refusal("create_mesh"):
        dist.auto_parallel.create_mesh([(ODD, -1)])
    check_against_a_barrier("shard_tensor", lambda: hs.shard_tensor([1], line(), [R], src=0))
    program = hs.Program()
    hs.all_gather_into_tensor(program.input("all", SIZE, ODD), program.input("one", 1, ODD))
    assert "all_gather_into_tensor(one, all)" in str(program)
    with refusal("Program.run"):
        program.run({"all": whole(ODD), "one": one(ODD)})


def test_calls_on_files(shared):
    manager, state = hs.CheckpointManager(shared / "run", signals=()), {"x": one("float64")}
    calls = {
        "should_stop": manager.should_stop,
        "should_save": manager.should_save,
        "save": lambda: manager.save(1, state),
        "restore": manager.restore,
        "save_state_dict": lambda: dist.save_state_dict(state, shared),
        "load_state_dict": lambda: dist.load_state_dict(state, shared),
        "load": lambda: hs.load(shared / "0.h5"),
        "load_into": lambda: hs.load_into(shared / "0.h5", state),
        "export": lambda: hs.export(shared / "x.nc", state),
    }
    for name, call in calls.items():
        check_against_a_barrier(name, call)
        call()
    for name, call in [
        ("save", lambda: manager.save(2, {"x": tensor(ODD), "y": None if RANK else object()})),
        ("restore", lambda: manager.restore(into={"x": one(ODD)})),
        ("restore", lambda: manager.restore(like="jax" if RANK else None)),
        ("restore", lambda: manager.restore(into=state if RANK else None)),
        ("save_state_dict", lambda: dist.save_state_dict({"x": RANK or object()}, shared)),
        ("load_state_dict", lambda: dist.load_state_dict({"x": one(ODD)}, shared)),
    ]:
        with refusal(name):
            call()
    with refusal("all_reduce" if RANK else "should_stop", "ranks disagree on operation"):
        hs.all_reduce(np.array(0), "max") if RANK else manager.should_stop()
