"""How torch's ranks and the job's fit together."""

import numpy as np
import pytest
from job import RANK, SIZE, line, ranks
from torch_job import device_mesh, gloo

import hpcshard as hs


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
