"""Ranks that differ get one readable error each, with nothing changed, and the job goes on."""

import numpy as np
import pytest
from job import LAST, RANK, S0, S1, SIZE, R, check, check_tensor, line, put, ranks

import hpcshard as hs

pytestmark = ranks(2)
ODD = RANK == LAST


def pick(usual, odd):
    return odd if ODD else usual


def x():
    return hs.zeros((8, 8), line(), [S0])


BACKWARDS = line()[::-1]
MISTAKES = {
    "dtype": (
        lambda: hs.all_reduce(np.ones(3, pick("f4", "i4"))),
        "dtype: float32 on rank.*, int32 on",
    ),
    "shape": (
        lambda: hs.all_reduce(np.ones(pick(3, 10**6))),
        r"shape: \(3,\) on .*\(1000000,\) on",
    ),
    "op": (lambda: hs.all_reduce(np.ones(3), pick("sum", "max")), "op: sum on .* max on"),
    "root": (lambda: hs.broadcast(np.ones(3), pick(0, 1)), "src: 0 on .* 1 on"),
    "operation": (
        lambda: hs.barrier() if ODD else hs.all_reduce(np.ones(3)),
        "all_reduce on .* barrier on",
    ),
    "placements": (
        lambda: hs.reshard(x(), line(), [pick(R, S1)]),
        r"placements: \[R\] on .*\[S\(1\)\] on",
    ),
    "mesh order": (
        lambda: hs.reshard(x(), pick(line(), BACKWARDS), [S1]),
        r"target mesh: .*ranks \[",
    ),
    "group order": (lambda: hs.all_reduce(np.ones(3), group=pick(line(), BACKWARDS)), "on group"),
    "budget": (
        lambda: hs.reshard(x(), line(), [R], max_buffer_bytes=pick(99, 98)),
        "max_buffer_bytes",
    ),
    "created mesh": (lambda: hs.create_mesh({pick("a", "b"): -1}), r"mesh: \(a="),
    "communicator": (
        lambda: hs.ProcessMesh([[pick(line(), BACKWARDS).process_ids]]).comm,
        "on mesh",
    ),
    "out": (
        lambda: hs.reshard(x(), line(), [R], out=pick(None, x())),
        "failed with ValueError: out is",
    ),
    "one rank's placements": (
        lambda: hs.reshard(x(), line(), [pick(R, hs.Shard(5))]),
        r"failed.*Shard\(5\)",
    ),
    "not an array": (lambda: hs.all_reduce(pick(np.ones(1), None)), "failed with TypeError"),
    "no memory": (lambda: hs.reshard(x(), line(), [R], device=pick("cpu", "tpu")), "failed.*'tpu'"),
    "halo": (lambda: hs.exchange_halo(x(), pick(1, 2)), "on width"),
    "axis": (lambda: x().sum(pick(0, 1)), r"sum\(axis=\(1,\)\) on"),
    "halo's width": (lambda: hs.exchange_halo(x(), pick(1, -1)), "failed.*at least 0"),
    "keyword of a sum": (lambda: x().sum(**pick({}, {"where": 1})), "failed.*not where"),
    "axis of a mean": (lambda: x().mean(pick(0, 2)), "failed.*out of range"),
    "matmul's shapes": (lambda: x() @ np.ones((pick(8, 7), 2), "f4"), "failed.*cannot multiply"),
    "matmul's operands": (lambda: x() @ np.ones((8, pick(2, 3)), "f4"), "disagree on b"),
    "matmul's placements": (lambda: hs.matmul(x(), x(), placements=pick([R], "R")), "failed"),
    "reshard's tensor": (lambda: hs.reshard(pick(x(), np.ones(3)), line(), [R]), "a DistTensor"),
    "reshard's mesh": (lambda: hs.reshard(x(), pick(line(), "x"), [R]), "a ProcessMesh"),
    "a list for reshard_many": (
        lambda: hs.reshard_many(pick({0: x()}, [x()]), pick({0: (line(), [R])}, [(line(), [R])])),
        "failed.*takes a dict",
    ),
    "out of reshard_many": (
        lambda: hs.reshard_many({0: x()}, {0: (line(), [R])}, out=pick(None, [x()])),
        "failed.*takes a dict",
    ),
    "unshard's dst": (lambda: hs.unshard_dtensor(x(), dst=pick(0, -1)), "failed.*dst must be"),
    "a dst beyond the job": (lambda: hs.unshard_dtensor(x(), dst=pick(0, 99)), "failed.*rank 99"),
    "shard_tensor's src": (
        lambda: hs.shard_tensor(np.ones(3), line(), [S0], src=pick(0, "0")),
        "failed.*src must be",
    ),
    "a local piece": (
        lambda: hs.dtensor_from_local(pick(np.ones(3), None), line(), [S0]),
        "failed.*not None",
    ),
    "shard_op's arguments": (
        lambda: hs.shard_op(lambda *a: a[0], line(), [[S0], [S0]])(*pick([x(), x()], [x()])),
        "failed.*2 entries",
    ),
    "shard_op's function": (
        lambda: hs.shard_op(lambda a: a + pick(1, None), line())(x().to("cpu")),
        "failed with TypeError",
    ),
    "reduce's dst": (lambda: hs.reduce(np.ones(3), pick(0, 99)), "failed.*not in the group"),
    "broadcast's src": (lambda: hs.broadcast(np.ones(3), pick(0, None)), "failed.*an integer"),
    "a gather's output": (
        lambda: hs.all_gather_into_tensor(np.ones(pick(SIZE, SIZE + 1)), np.ones(1)),
        "failed.*needs output of shape",
    ),
    "a scatter's op": (
        lambda: hs.reduce_scatter_tensor(np.ones(1), np.ones(SIZE), pick("sum", "add")),
        "failed.*op must be",
    ),
    "a gather's list": (
        lambda: hs.all_gather(pick([np.ones(1) for _ in range(SIZE)], []), np.ones(1)),
        "failed.*one array for each",
    ),
    "a scatter's list": (
        lambda: hs.reduce_scatter(np.ones(1), pick([np.ones(1)] * SIZE, np.ones((SIZE, 1)))),
        "failed.*must be a list",
    ),
    "all_to_all's outputs": (
        lambda: hs.all_to_all(
            pick([np.ones(1) for _ in range(SIZE)], [np.ones(1)] * SIZE), [np.ones(1)] * SIZE
        ),
        "failed.*share memory",
    ),
    "mesh sizes": (lambda: hs.create_mesh({"a": pick(-1, 0)}), "failed.*must be positive"),
    "save's path": (lambda: hs.save(pick("never.h5", 7), {}), "failed.*path must be"),
    "load's driver": (lambda: hs.load("never.h5", driver=pick("auto", "x")), "failed.*driver"),
    "load_into's path": (lambda: hs.load_into(pick("never.h5", None), {}), "failed.*path must"),
    "all_to_all": (
        lambda: hs.all_to_all(
            [np.ones(pick(2, 2 + k)) for k in range(1, SIZE + 1)], [np.ones(2)] * SIZE
        ),
        r"rank 0 sends shape \(2,\), but output_list\[0\] has shape \(3,\)",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_all_ranks_raise_and_go_on(name):
    call, message = MISTAKES[name]
    with pytest.raises(hs.RankError, match=message) as caught:
        call()
    assert f"rank {LAST}" in str(caught.value)
    check_tensor(hs.reshard(hs.shard_tensor(np.eye(8), line(), [S0]), line(), [S1]), np.eye(8))


def test_a_refused_call_changes_nothing():
    array = put(np.full(5, RANK))
    with pytest.raises(hs.RankError):
        hs.all_reduce(array, pick("sum", "prod"))
    check(array, np.full(5, RANK))


def test_a_task_raises_from_wait_and_later_ones_succeed():
    good = put(np.ones(3))
    tasks = [
        hs.all_reduce(np.ones(pick(1, 2)), async_op=True),
        hs.all_reduce(pick(np.ones(1), "text"), async_op=True),
        hs.all_reduce(good, async_op=True),
    ]
    tasks[2].wait()
    check(good, np.full(3, float(SIZE)))
    for task in tasks[:2] * 2:
        with pytest.raises(hs.RankError):
            task.wait()


@pytest.mark.parametrize("length", [3, 500_000])
def test_of_send_and_recv_the_receiver_raises(length):
    if RANK == 0:
        hs.send(put(np.ones(length, "float32")), LAST)
        hs.send(put(np.ones(length)), LAST)
        with pytest.raises(TypeError):
            hs.send("text", LAST)
        hs.send(put([7]), LAST)
    elif ODD:
        target = put([0])
        with pytest.raises(
            hs.RankError,
            match=rf"rank 0 sent float32 \[{length}\], but rank {LAST} expects int64 \[1\]",
        ):
            hs.recv(target, 0)
        with pytest.raises(ValueError, match="read-only"):
            hs.recv(np.broadcast_to(0.0, length), 0)
        with pytest.raises(hs.RankError, match="the send on rank 0 failed with TypeError"):
            hs.recv(target, 0)
        check(target, [0])
        hs.recv(target, 0)
        check(target, [7])


def test_an_exports_errors_speak_of_exports(shared):
    with pytest.raises(hs.RankError, match=r"^export: ranks disagree on 'u'.*dtensor_from_local$"):
        hs.export(shared / "a.nc", {"u": np.full(2, RANK)})
    with pytest.raises(hs.RankError, match=r"^export: ranks disagree on async_op"):
        hs.export(shared / "a.nc", {"u": x()}, async_op=ODD).wait()
