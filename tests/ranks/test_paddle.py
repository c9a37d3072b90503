"""hpcshard.paddle, against what the real Paddle offers and in the manner of its documentation."""

import datetime
import inspect
import json
import operator
from pathlib import Path

import numpy as np
import pytest
from job import LAST, RANK, SIZE, check, grid, put, ranks

import hpcshard as hs
import hpcshard.paddle as dist
from hpcshard.device.selection import device_named

PADDLE = json.loads((Path(__file__).parents[1] / "data" / "paddle_spellings.json").read_text())
NAMES = vars(dist) | {"datetime": datetime}
STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


@pytest.mark.once
def test_names_keywords_and_defaults_are_paddles():
    for name, theirs in PADDLE["signatures"].items():
        parameters = inspect.signature(operator.attrgetter(name)(dist)).parameters.values()
        ours = [p for p in parameters if p.kind != p.KEYWORD_ONLY]
        assert [STARS.get(p.kind, "") + p.name for p in ours] == [t.split("=")[0] for t in theirs]
        for parameter, text in zip(ours, theirs, strict=True):
            if default := text.partition("=")[2]:
                assert parameter.default == eval(default, NAMES), (name, text)
    for name, members in PADDLE["members"].items():
        assert set(members) <= set(getattr(dist, name).__members__)


@pytest.mark.once
def test_expressions_give_what_they_give_in_paddle():
    if RANK == 0:  # their meshes have this one rank
        assert {text: eval(text, NAMES) for text in PADDLE["values"]} == PADDLE["values"]


@pytest.fixture
def pair():
    """The group of two ranks that Paddle's examples assume."""
    assert dist.init_parallel_env().nranks == SIZE and dist.is_initialized()
    return dist.new_group([1, 0])


@ranks(2)
def test_the_example_of_reshard():
    mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    a = put(np.ones([10, 20]))
    d_tensor = dist.shard_tensor(a, mesh, [dist.Partial()])
    out_d_tensor = dist.reshard(d_tensor, mesh, [dist.Replicate()])
    assert out_d_tensor.placements[0].is_replicated() and out_d_tensor.process_mesh == mesh
    check(out_d_tensor._local_value(), np.ones([10, 20]) if RANK < 2 else None)


@ranks(2)
def test_the_examples_of_all_reduce_and_reduce_scatter(pair):
    data = put([[4, 5, 6], [4, 5, 6]] if dist.get_rank() == 0 else [[1, 2, 3], [1, 2, 3]])
    dist.all_reduce(data, group=pair)
    data1, data2 = (put([0, 1]), put([2, 3])) if RANK == 0 else (put([4, 5]), put([6, 7]))
    dist.reduce_scatter(data1, [data1, data2], group=pair, sync_op=False).wait()
    check(data, [[5, 7, 9] if pair.is_member() else [1, 2, 3]] * 2)
    check(data1, {0: [4, 6], 1: [8, 10]}.get(RANK, [4, 5]))
    inside = RANK < 2
    assert (pair.ranks, pair.rank, pair.world_size) == (
        [0, 1],
        *((RANK, 2) if inside else (-1, -1)),
    )


def test_create_mesh_and_dist_attr():
    before = dist.get_mesh()
    mesh = dist.auto_parallel.create_mesh(mesh_dims=[("dp", SIZE), ("mp", 1)])
    assert dist.auto_parallel.get_mesh() is mesh and isinstance(mesh["dp"], dist.ProcessMesh)
    dist.set_mesh(before)

    whole = np.arange(6.0 * SIZE).reshape(2 * SIZE, 3)
    by_rows = dist.DistAttr(mesh=mesh, sharding_specs=["dp", None])
    x = dist.shard_tensor(whole, dist_attr=by_rows, dtype="int16")
    assert (x.dist_attr, x.dist_attr.dims_mapping, x._local_shape) == (by_rows, [0, -1], [2, 3])
    y = dist.reshard(dist_tensor=x, dist_attr=dist.DistAttr(mesh, [None, "dp"]))
    assert y.placements[0].get_dim() == 1 and type(y.numpy()) is np.ndarray
    check(y.numpy(), whole.astype("int16"))
    check(dist.unshard_dtensor(dist.reshard(y, by_rows)), whole.astype("int16"))
    for made in (
        dist.dtensor_from_fn(np.eye, mesh, [dist.Shard(0)], 3, k=1),
        dist.dtensor_from_fn(np.eye, by_rows, 3, k=1),
        dist.dtensor_from_fn(np.eye, dist_attr=by_rows, N=3, k=1),
    ):
        assert made.dist_attr == by_rows
        check(made.numpy(), np.eye(3, k=1))


def test_dist_attr_keeps_what_specs_cannot_say():
    placements = [dist.Partial(dist.ReduceType.kRedSum), hs.Shard(0, sections=[2, 1])]
    x = dist.shard_tensor([0.5, 1, 2], grid(), placements)
    assert x.dist_attr.dims_mapping == [1] and "Partial" in repr(x.dist_attr)
    assert dist.shard_tensor(np.ones(3), dist_attr=x.dist_attr).layout == x.layout
    check(x.numpy(), np.array([0.5, 1, 2], "float32"))
    nested = dist.shard_tensor([1], grid(), [dist.Shard(0)] * 2, place="cpu")
    assert (nested.device, x.device) == ("cpu", device_named(None).name)
    with pytest.raises(ValueError, match=r"\[\('x', 'y'\)\] splits an axis over several"):
        _ = nested.dist_attr.dims_mapping


@pytest.mark.parametrize("sync_op", [True, False])
def test_empty_lists_are_filled(sync_op):
    everywhere, at_root, swapped = [], [], []
    for task in (
        dist.all_gather(everywhere, put([RANK, 7]), sync_op=sync_op),
        dist.gather(put([RANK, 7]), at_root, dst=LAST, sync_op=sync_op),
        dist.alltoall(swapped, [put([RANK, k]) for k in range(SIZE)], sync_op=sync_op),
    ):
        task.wait()
    assert (len(everywhere), len(at_root), len(swapped)) == (SIZE, SIZE * (RANK == LAST), SIZE)
    for k in range(SIZE):
        check(everywhere[k], [k, 7])
        check(swapped[k], [k, RANK])
    for k, entry in enumerate(at_root):
        check(entry, [k, 7])


def test_the_other_collectives():
    largest, copy, part, total, received = (put([RANK]) for _ in range(5))
    whole, swapped = put([0] * SIZE), put([0] * SIZE * (RANK + 1))
    dist.reduce(largest, 0, dist.ReduceOp.MAX)
    dist.broadcast(copy, src=LAST)
    dist.scatter(part, tensor_list=[put([10 * RANK + k]) for k in range(SIZE)], src=LAST)
    dist.all_gather(whole, put([RANK]))
    dist.reduce_scatter(total, whole)
    sizes = [k + 1 for k in range(SIZE)]
    dist.alltoall_single(swapped, put([RANK] * sum(sizes)), sizes, [RANK + 1] * SIZE)
    sending = dist.isend(put([RANK]), dst=(RANK + 1) % SIZE)
    dist.irecv(received, src=(RANK - 1) % SIZE).wait()
    sending.wait()
    sending = dist.send(received, (RANK + 1) % SIZE, sync_op=False)
    dist.recv(twice := put([0]), (RANK - 1) % SIZE)
    sending.wait()
    dist.barrier()
    check(largest, [RANK or LAST])
    check(copy, [LAST])
    check(part, [10 * LAST + RANK])
    check(total, [SIZE * RANK])
    check(swapped, np.repeat(range(SIZE), RANK + 1))
    check(twice, [(RANK - 2) % SIZE])


@ranks(2)
def test_a_refused_call_leaves_its_list_empty_on_all_ranks():
    tensor_list = []
    with pytest.raises(hs.RankError, match="rank 0 failed with TypeError"):
        dist.all_gather(tensor_list, np.ones(2) if RANK else [1.0, 1.0])
    assert tensor_list == []


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dist.shard_tensor([1]), TypeError, "either a mesh and placements, or dist_attr"),
        (lambda: dist.shard_tensor([1], grid(), [], place="xpu"), ValueError, "place must be"),
        (lambda: dist.new_group([0, SIZE]), ValueError, "this job has only"),
        (lambda: dist.ProcessMesh([0], mesh=[0]), TypeError, "two names"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
