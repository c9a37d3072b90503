"""Meshes that come from MPI's own communicators and sizes, and tensors that keep units whole."""

import numpy as np
import oracle
import pytest
from job import RANK, S1, SIZE, WORLD, check_tensor, line, put
from mpi4py import MPI

import hpcshard as hs


def test_open_sizes_are_mpis():
    assert hs.create_mesh({"x": -1, "y": -1}).shape == MPI.Compute_dims(SIZE, 2)
    assert hs.create_mesh({"x": -1, "y": 1, "z": -1}).shape == MPI.Compute_dims(SIZE, [0, 1, 0])


def test_a_cartesian_communicator_becomes_its_grid():
    backwards = WORLD.Split(0, -RANK)
    cart = backwards.Create_cart(MPI.Compute_dims(SIZE, 2), periods=[True, False])
    mesh = hs.ProcessMesh.from_comm(cart, ["x", "y"])
    assert (mesh.shape, mesh.dim_names) == (cart.dims, ["x", "y"])
    assert (mesh.process_ids, mesh.coordinate()) == (cart.allgather(RANK), tuple(cart.coords))
    assert hs.ProcessMesh.from_comm(MPI.Intracomm(cart)) == mesh
    assert hs.ProcessMesh.from_comm(mesh.comm) == mesh
    cart.Free()
    backwards.Free()


def test_any_other_communicator_becomes_a_line():
    half = WORLD.Split(RANK % 2)
    mesh = hs.ProcessMesh.from_comm(half)
    assert (mesh.ndim, mesh.process_ids) == (1, list(range(RANK % 2, SIZE, 2)))
    half.Free()
    with pytest.raises(TypeError, match="COMM_NULL"):
        hs.ProcessMesh.from_comm(half)


def test_units_survive_reshards_and_checkpoints(shared):
    whole, heads = oracle.numbered((20, 3)), hs.Shard(0, sections=(12, 4, 4), unit=4)
    x = hs.reshard(hs.shard_tensor(whole, line(), [S1]), line(), [heads])
    check_tensor(x, whole)
    hs.save(shared / "heads.h5", {"x": x})
    loaded = hs.load(shared / "heads.h5", line(max(SIZE - 1, 1)))["x"]
    assert loaded.placements == [heads]
    check_tensor(loaded, whole)


def test_pieces_keep_their_units_only_if_they_fit_them():
    heads = [hs.Shard(0, unit=4)]
    x = hs.dtensor_from_local(put(np.zeros(8 if RANK == 0 else 4)), line(), heads)
    assert (x.shape, x.placements) == ((4 * SIZE + 4,), heads)
    if SIZE > 1:
        per_head = hs.shard_op(lambda a: a.reshape(-1, 4).sum(axis=1) + 1, line())(x)
        assert per_head.placements == [hs.Shard(0)]
        check_tensor(per_head, np.ones(SIZE + 1))
