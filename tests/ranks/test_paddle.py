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


def test_dtensor_from_local_shares_memory_and_takes_uneven_pieces():
    mesh = dist.ProcessMesh(range(SIZE), ["x"])
    x = dist.dtensor_from_local(local := put([RANK] * (RANK + 1)), mesh, [dist.Shard(0)])
    local += 1
    check(x.numpy(), np.repeat(range(1, SIZE + 1), range(1, SIZE + 1)))
    terms = dist.dtensor_from_local(local_tensor=put([2]), mesh=mesh, placements=[dist.Partial()])
    check(terms.numpy(), [2 * SIZE])
    with pytest.raises(TypeError, match="DistTensor"):
        dist.dtensor_from_local(x, mesh, [dist.Shard(0)])


def test_get_group_gives_paddles_group_in_ascending_order():
    ids = grid().mesh[:, ::-1]
    mesh, row = dist.ProcessMesh(ids, ["x", "y"]), sorted(ids[RANK // ids.shape[1]].tolist())
    for group in (mesh.get_group("y"), mesh.get_group(dim_name=1), mesh["y"].get_group()):
        assert (group.ranks, group.nranks, group.rank) == (row, len(row), row.index(RANK))
    dist.all_gather(gathered := [], put([RANK]), group)
    assert [int(entry[0]) for entry in gathered] == row
    first = dist.ProcessMesh([0]).get_group()
    assert (first.is_member(), first.world_size) == ((False, -1) if RANK else (True, 1))
    for name in (None, "z"):
        with pytest.raises(ValueError, match=r"\['x', 'y'\]"):
            mesh.get_group(name)


@pytest.mark.parametrize("options", [{}, {"async_save": True}, {"safetensors": True}], ids=str)
def test_a_state_dict_loads_in_place_into_another_layout(shared, options):
    whole, path = np.arange(32).reshape(4, 8), shared / "new" / "checkpoint"
    w = dist.shard_tensor(whole, grid(), [dist.Shard(0), dist.Shard(1)])
    assert dist.save_state_dict({"model": {"w": w}, "opt.m": put([1, 2])}, path, **options) is None
    w, m = dist.shard_tensor(0 * whole, grid(), [dist.Replicate(), dist.Shard(0)]), put([0, 0])
    state = {"model.w": w, "opt": {"m": m}}
    assert dist.load_state_dict(state, path, safetensors="safetensors" in options) is None
    check(w.numpy(), whole)
    check(m, [1, 2])
    assert state["opt"]["m"] is m


@pytest.mark.once
def test_versions_of_a_state_dict(shared):
    def loaded(**options):
        dist.load_state_dict(state := {"run": {"step": None}}, shared, **options)
        return state["run"]["step"]

    for step, unique_id in enumerate([None, None, 10, None, 9]):
        dist.save_state_dict({"run.step": step}, shared, unique_id=unique_id, async_save=True)
    assert [loaded(unique_id=k) for k in (None, 0, 9, 10)] == [3, 1, 4, 3]
    with pytest.raises(hs.CheckpointError, match=r"no unique_id 5, only \[0, 9, 10\]"):
        loaded(unique_id=5)


@pytest.mark.once
def test_a_state_dict_may_take_a_part_of_the_file_but_not_more(shared):
    dist.save_state_dict({f"stage{RANK}": np.full(2, RANK), "other": np.ones(1)}, shared)
    dist.load_state_dict({f"stage{LAST - RANK}": (found := np.zeros(2, int))}, shared)
    check(found, [LAST - RANK] * 2)
    with pytest.raises(ValueError, match="'absent'"):
        dist.load_state_dict({"other": np.ones(1), "absent": np.ones(1)}, shared)


@ranks(2)
@pytest.mark.once
def test_the_coordinators_plain_arrays_are_stored(shared):
    group, state = dist.new_group(range(1, SIZE)), {"mean": np.array([RANK])}
    for options, expected in [
        ({}, 0),
        ({"coordinator_rank": LAST}, LAST),
        ({"process_group": group}, 1),
    ]:
        dist.save_state_dict(state, shared, **options)
        dist.load_state_dict({"mean": (found := np.array([-1]))}, shared)
        check(found, [expected])
    with pytest.raises(hs.RankError, match="'mean'"):
        dist.save_state_dict(state, shared, save_replicas=True)


@pytest.mark.once
def test_mistakes_with_state_dicts(shared):
    state = {"w": np.ones(1)}
    with pytest.raises(hs.CheckpointError, match="no such file"):
        dist.load_state_dict(state, shared / "nothing")
    for name in ("0.metadata", "0_0.distcp"):
        (shared / name).touch()
    with pytest.raises(hs.CheckpointError, match="Paddle itself wrote it"):
        dist.load_state_dict(state, shared)
    with pytest.raises(hs.CheckpointError, match="File exists"):
        dist.save_state_dict(state, shared / "0.metadata")
    with pytest.raises(ValueError, match="aoa_config is not supported"):
        dist.load_state_dict(state, shared, aoa_config={"aoa_statements": []})
    with pytest.raises(ValueError, match=r"two items are 'a\.w'"):
        dist.save_state_dict({"a": state, "a.w": np.ones(1)}, shared)
    with pytest.raises(TypeError, match="state_dict must be a dict, not str"):
        dist.save_state_dict("path", state)
