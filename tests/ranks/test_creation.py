import copy
import random

import h5py
import numpy as np
import oracle
import pytest
from job import (
    LAST,
    RANK,
    S0,
    S1,
    SIZE,
    WORLD,
    P,
    R,
    check,
    check_tensor,
    grid,
    line,
    put,
    ranks,
)
from mpi4py import MPI

import hpcshard as hs
from hpcshard.device.selection import device_named


def test_ranks_and_sizes():
    assert (hs.get_rank(), hs.get_world_size()) == (RANK, SIZE)
    backwards = hs.ProcessMesh(range(LAST, -1, -1))
    assert (hs.get_rank(backwards), hs.get_world_size(backwards)) == (LAST - RANK, SIZE)
    assert hs.get_rank(line(1)) == (0 if RANK == 0 else -1)
    node = WORLD.Split_type(MPI.COMM_TYPE_SHARED, key=RANK)
    assert hs.get_local_rank() == node.rank
    if node.rank == 0:  # alone, so these must not be collective
        assert (hs.get_rank(node), hs.get_world_size(node)) == (0, node.size)
    node.Barrier()
    node.Free()


def test_create_mesh():
    mesh = hs.create_mesh({"a": 1, "b": -1})
    assert hs.get_mesh() is mesh
    assert (mesh.shape, mesh.dim_names, mesh.coordinate()) == ([1, SIZE], ["a", "b"], (0, RANK))
    hs.create_mesh([("dp", 2), ("pp", 4), ("mp", 4)])
    stage = hs.get_mesh().get_mesh_with_dim("pp")[0]
    assert (stage.shape, stage.dim_names) == ([2, 4], ["dp", "mp"])
    assert stage.process_ids == [0, 1, 2, 3, 16, 17, 18, 19]
    with pytest.raises(ValueError, match="do not fill"):
        hs.create_mesh({"a": SIZE + 1, "b": -1})


def test_communicators_are_cartesian():
    mesh = hs.ProcessMesh(grid().mesh[::-1], ["x", "y"])
    assert isinstance(mesh.comm, MPI.Cartcomm)
    assert (mesh.comm.dims, tuple(mesh.comm.coords)) == (mesh.shape, mesh.coordinate())
    assert mesh.comm.allgather(RANK) == mesh.process_ids
    for name, remain in (("x", [True, False]), ("y", [False, True])):
        sub = mesh.comm.Sub(remain)
        assert isinstance(mesh[name].comm, MPI.Cartcomm)
        assert mesh[name].comm.Compare(sub) == MPI.CONGRUENT
        sub.Free()
    assert mesh["y", "x"].process_ids == mesh.mesh.T.ravel().tolist()


def test_a_communicator_involves_only_members_and_is_made_once():
    if RANK == LAST:  # alone
        assert hs.ProcessMesh([LAST]).comm.size == 1
    assert (line(1).comm is None) == (RANK != 0)
    assert len({id(line().comm) for _ in range(3000)}) == 1


def test_a_mesh_larger_than_the_job_cannot_be_used():
    large, x = line(SIZE + 1), hs.zeros(4, line(), [S0])
    for use in (
        lambda: large.comm,
        lambda: hs.zeros(4, large, [S0]),
        lambda: hs.shard_tensor(np.ones(4), large, [S0]),
        lambda: hs.shard_tensor(np.ones(4), large, [S0], src=0),
        lambda: hs.reshard(x, large, [S0]),
        lambda: hs.barrier(large),
    ):
        with pytest.raises(ValueError, match=f"includes rank {SIZE}, but this job has only {SIZE}"):
            use()


def test_every_way_to_make_a_tensor_agrees():
    rng = random.Random(3)
    for _ in range(30):
        _, layout, dtype = oracle.random_case(rng, SIZE)
        place, whole = (layout.mesh, layout.placements), oracle.values(layout.shape, dtype)
        scenario = oracle.Scenario(hs.Layout(layout.shape, line(1), [R]), layout, dtype)
        scenario.term = lambda _, whole=whole: whole
        check(hs.shard_tensor(whole, *place).local, scenario.after(RANK))
        check(
            hs.shard_tensor(whole if RANK == LAST else None, *place, src=LAST).local,
            scenario.after(RANK),
        )
        scenario.term = lambda _, whole=whole: np.zeros_like(whole)
        check(hs.zeros(layout.shape, *place, dtype=dtype).local, scenario.after(RANK))
        scenario.term = lambda _, whole=whole: np.ones_like(whole)
        ones = hs.dtensor_from_fn(np.ones, *place, layout.shape, dtype=dtype)
        assert ones.dtype == dtype
        check(ones.local, scenario.after(RANK))

        local = oracle.part(whole, layout, RANK)
        found = hs.dtensor_from_local(local, *place)
        assert found.local is local
        assert local is None or found.layout == layout


def test_fromfunction():
    placements = [hs.Shard(1, sections=(4, 3)), S0]
    x = hs.fromfunction(lambda i, j: 7 * i + j, grid(), placements, (5, 7))
    check_tensor(x, oracle.numbered((5, 7)))
    check_tensor(
        hs.fromfunction(lambda i, j: 2.5, hs.DistAttr(line(), ["x"]), (3, 2)), np.full((3, 2), 2.5)
    )
    assert x.device == device_named(None).name


def test_shard_tensor_copies_and_takes_lists_and_datasets(shared):
    data = np.arange(6.0)
    x = hs.shard_tensor(data, line(), [S0])
    data += 1
    check_tensor(x, np.arange(6.0))
    check_tensor(hs.shard_tensor([[1, 2], [3, 4]], line(), [hs.Shard(-1)]), [[1, 2], [3, 4]])
    check_tensor(hs.shard_tensor(np.float32(2), line(), []), np.float32(2))
    with h5py.File(shared / f"{RANK}.h5", "w") as file:
        check_tensor(
            hs.shard_tensor(file.create_dataset("d", data=data, dtype=">f8"), line(), [S0]), data
        )


def test_uneven_pieces_become_sizes():
    sizes = [(3 * rank + 1) % 5 for rank in range(SIZE)]
    whole = np.arange(sum(sizes))
    local = put(np.split(whole, np.cumsum(sizes))[RANK])
    for mesh, placements in ((line(), [S0]), (grid(), [S0, S0])):
        x = hs.dtensor_from_local(local, mesh, placements)
        assert x.shape == whole.shape
        check(hs.unshard_dtensor(x), whole)


@ranks(2)
def test_pieces_that_do_not_fit_together_are_refused():
    with pytest.raises(ValueError, match="ranks 0 and 1 hold the same range of axis 1"):
        hs.dtensor_from_local(np.ones((2, 1 + RANK)), line(), [S0])
    with pytest.raises(hs.RankError, match="dtype: int8 on rank 0, float32 on rank"):
        hs.dtensor_from_local(np.ones(2, "float32" if RANK else "int8"), line(), [S0])
    with pytest.raises(ValueError, match=r"local has shape \(9,\)"):
        hs.dtensor_from_local(np.ones(9), line(), [S0], shape=4)
    with pytest.raises(hs.RankError, match="rank 0 failed.*data on rank src"):
        hs.shard_tensor(None, line(), [S0], src=0)


def test_a_tensors_attributes():
    x = hs.shard_tensor(oracle.numbered((9, 2)), line(), [S0])
    assert (x.shape, x.ndim, x.dtype, x.mesh, x.placements) == ((9, 2), 2, "int64", line(), [S0])
    check(x.local, oracle.numbered((9, 2))[x.box])
    assert x.to(x.device) is x and x.to("cpu").device == "cpu"
    assert repr(x).startswith("<DistTensor int64 (9, 2) as [S(0)] on (x=")
    twin = copy.deepcopy(x)
    x.local += 1
    check_tensor(x, oracle.numbered((9, 2)) + 1)
    check_tensor(twin, oracle.numbered((9, 2)))
    with pytest.raises(ValueError, match="this rank holds"):
        x.local = np.ones(3)


@pytest.mark.parametrize(
    ("data", "placements", "error", "message"),
    [
        (np.ones(3), [S1], ValueError, r"Shard\(1\) needs a tensor of at least 2 dimensions"),
        (np.float32(1), [S0], ValueError, "at least 1 dimension,"),
        (np.ones(3), [S0, R, R], ValueError, "one placement for each mesh dimension"),
        (np.ones(3), S0, TypeError, "must be a list"),
        (np.ones(3), ["x"], TypeError, "must be a list of Shard"),
        (np.ones(3), [P, hs.Partial("max")], ValueError, "the same op"),
        (np.ones(3, int), [hs.Partial("avg")], ValueError, "floating-point"),
        (np.ones(3, complex), [hs.Partial("max")], ValueError, "have an order"),
        (np.ones(3), [hs.Partial("any")], ValueError, "bool"),
        (np.array(["a"]), [R], TypeError, "not supported"),
        (np.ma.ones(3), [R], TypeError, "masked"),
    ],
)
def test_mistakes_are_refused_on_every_rank(data, placements, error, message):
    with pytest.raises(error, match=message):
        hs.shard_tensor(data, grid(), placements)
    if error is ValueError:
        with pytest.raises(error, match=message):
            hs.reshard(hs.shard_tensor(data, grid(), []), grid(), placements)


def test_without_placements_a_new_tensor_is_replicated():
    for x in (
        hs.zeros((4,), line()),
        hs.shard_tensor(np.zeros(4, "float32"), line()),
        hs.shard_tensor(np.zeros(4, "float32"), line(), src=0),
        hs.dtensor_from_local(np.zeros(4, "float32"), line()),
        hs.dtensor_from_fn(np.zeros, line(), shape=4, dtype="float32"),
    ):
        assert x.placements == [hs.Replicate()]
        check_tensor(x, np.zeros(4, "float32"))
