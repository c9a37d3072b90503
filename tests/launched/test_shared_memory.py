"""Where shared memory cannot be had, all ranks go through MPI. And the settings that choose."""

import pytest
from launching import ONE_RANK, code, succeed


@pytest.mark.parametrize(
    ("fault", "rank", "transport"),
    [
        ("vars(os).pop('memfd_create', None)", 0, "shared"),  # as in conda-forge's Pythons
        ("os.environ['HPCSHARD_CORE'] = '0'", 1, "messages"),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16,) * 2)", 0, "messages"),
        ("os.readlink = lambda path: 'what another container has open'", 1, "messages"),
        ("hs.runtime.segment.open = None", 2, "messages"),
    ],
    ids=["Python", "no core", "file size limit", "container", "any error"],
)
def test_all_ranks_use_mpi_if_one_cannot_have_shared_memory(fault, rank, transport):
    text = f"""
        import resource
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == {rank}:
            {fault}
        mesh = hs.create_mesh({{"x": -1}})
        with hs.trace() as calls:
            for side in 6, 1200:
                whole = np.arange(side * side).reshape(side, side)
                y = hs.reshard(hs.shard_tensor(whole, mesh, [hs.Shard(0)]), mesh, [hs.Shard(1)])
                assert (y.local == whole[y.box]).all()
        assert calls[0].transport == {transport!r}
    """
    succeed(3, *code(text), env={"HPCSHARD_TRANSPORT": None}, seconds=30)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("HPCSHARD_TRANSPORT", "nccl", "must be one of auto, collectives, shared, messages"),
        ("HPCSHARD_TRANSPORT", " Shared", "auto on rank 0, shared on rank 1"),
        ("HPCSHARD_GPU_OUTBOX_MIB", "1G", "must be a whole number"),
    ],
)
def test_a_bad_setting_on_one_rank_fails_the_start_on_all(name, value, message):
    text = f"""
        {ONE_RANK}os.environ[{name!r}] = {value!r}
        try:
            hs.init()
        except ValueError as error:
            os.write(1, f"{{error}}\\n".encode())
        os.environ.pop({name!r}, None)
        hs.barrier()
    """
    assert succeed(2, *code(text), env={"HPCSHARD_TRANSPORT": None}).count(message) == 2
