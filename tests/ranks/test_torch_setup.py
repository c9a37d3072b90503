"""How torch and the job fit together: their ranks, and their CUDA streams."""

import numpy as np
import oracle
import pytest
from job import RANK, S0, S1, SIZE, check, check_tensor, line, put, ranks
from torch_job import device_mesh, gloo

import hpcshard as hs
from hpcshard.layout import pytorch
from hpcshard.runtime.job import current_job


@ranks(2)
@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
def test_torchs_ranks_must_be_the_jobs(shared):
    hs.save(shared / "a.h5", {"x": np.ones(SIZE, "float32")})
    with gloo(rank={0: 1, 1: 0}.get(RANK, RANK)) as torch:
        dt, mesh = torch.distributed.tensor, device_mesh(list(range(SIZE)))
        x = dt.zeros(SIZE, device_mesh=mesh, placements=[dt.Shard(0)])
        calls = [
            lambda: hs.save(shared / "b.h5", {"x": x}),
            lambda: hs.load_into(shared / "a.h5", {"x": x}),
            lambda: hs.load(shared / "a.h5", mesh),
            lambda: hs.reshard(x, mesh, [dt.Replicate()]),
            lambda: hs.reshard(hs.zeros(2, line()), mesh, [dt.Shard(0)]),
        ]
        for call in [*calls, *[lambda: hs.from_torch(x)] * (RANK < 2)]:
            with pytest.raises((ValueError, hs.RankError), match="torch's ranks must be the job's"):
                call()
    assert not (shared / "b.h5").exists()


@pytest.fixture
def side_stream(request, monkeypatch):
    """A stream that stands in for torch's current one, since torch finds no GPU in the stand-in."""
    if request.config.getoption("device") in ("cpu", "standin-mixed"):
        pytest.skip("it needs a GPU on every rank; make test runs it on the stand-in")
    stream = current_job().devices.gpu.xp.cuda.Stream(non_blocking=True)
    monkeypatch.setattr(pytorch, "cuda_stream", lambda index: stream.ptr)
    yield stream
    stream.synchronize()


@pytest.mark.parametrize("async_op", [False, True])
def test_calls_are_ordered_on_torchs_stream(side_stream, shared, async_op):
    whole = oracle.numbered((2 * SIZE, 3 * SIZE), "float32")
    x, y = hs.shard_tensor(whole, line(), [S0]), hs.zeros(whole.shape, line(), [S1])
    total = put(np.zeros(3, "float32"))
    current_job().devices.gpu.xp.cuda.get_current_stream().synchronize()
    with side_stream:
        x.local += 1
    moved = hs.reshard(x, line(), [S1], out=y, async_op=async_op)
    if async_op:
        moved.wait()
    with side_stream:
        check_tensor(y, whole + 1)
        total += 1
    hs.all_reduce(total, async_op=async_op).wait()
    with side_stream:
        check(total, np.full(3, SIZE, "float32"))
        x.local += 1
    hs.save(shared / "a.h5", {"x": x}, async_op=async_op).wait()
    hs.load_into(shared / "a.h5", {"x": y})
    with side_stream:
        check_tensor(y, whole + 2)
