"""Many ranks: work that does not grow with them, and groups that never meet on a tag."""

import pytest
from launching import code, launch, succeed

FEW_TAGS = """
        from hpcshard.runtime.job import current_job
        current_job().openings.tags = {tags}
"""
NO_SEGMENTS = {"HPCSHARD_SHARED_MEMORY": "0"}


def test_36_ranks(tmp_path):
    """One job for four things, since it takes long to start."""
    text = """
        from hpcshard.runtime.group import Group
        from hpcshard.plan.batches import MOST_OPEN
        from hpcshard.runtime.job import current_job
        rank, line = hs.get_rank(), hs.ProcessMesh(range(36))

        # Once warm, a call plans nothing and sends no message, however many ranks it has.
        S0, S1, P, R = hs.Shard(0), hs.Shard(1), hs.Partial(), hs.Replicate()
        for side in 64, 67, 515:
            whole = np.arange(side * side).reshape(side, side)
            for before, after in (S0, S1), (S0, R), (P, S0), (P, R):
                x, files = hs.shard_tensor(whole, line, [before]), set()
                out = hs.reshard(x, line, [after])
                out *= 0
                sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
                hs.reshard(x, line, [after], out=out)
                sys.setprofile(None)
                assert (out.local == whole[out.box]).all()
                assert not [name for name in files if "/plan/" in name or "messages" in name], files

        # Without shared memory, each rank has 70 messages in a round.
        current_job().openings.with_segments = False
        posted, most = [], 0
        def counting(post):
            def counted(*args):
                global most
                posted[:] = [request for request in posted if request] + [post(*args)]
                most = max(most, len(posted))
                return posted[-1]
            return counted
        for shape in (72, 72), (3600, 3600):
            whole = np.add.outer(np.arange(shape[0], dtype="i4"), np.arange(shape[1], dtype="i4"))
            x = hs.shard_tensor(whole, line, [hs.Shard(0)])
            hs.reshard(x, line, x.placements, tag=1)
            plain = Group.send, Group.receive
            Group.send, Group.receive = map(counting, plain)
            y = hs.reshard(x, line[::-1], [hs.Shard(1)], max_buffer_bytes=1 << 20, tag=1)
            Group.send, Group.receive = plain
            assert (y.local == whole[y.box]).all()
        assert MOST_OPEN // 2 < most <= 2 * MOST_OPEN, most

        # A hash of their members alone would give these two groups one tag under MPICH.
        groups = [4, 6, 7, 10, 15], [0, 2, 3, 4, 5, 6, 7, 10, 12, 13, 14, 15]
        sums = [(np.ones(9), hs.ProcessMesh(group)) for group in groups][:: (-1) ** rank]
        for task in [hs.all_reduce(array, group=mesh, async_op=True) for array, mesh in sums]:
            task.wait()
        assert all((array == (mesh.size if rank in mesh else 1)).all() for array, mesh in sums)

        # As if on nodes of 8, and in several slabs.
        terms, total = (hs.Layout((301, 170), line, p) for p in ([hs.Partial()], []))
        plan = hs.plan_reshard(terms, total, "int64", ranks_per_node=8, max_buffer_bytes=1 << 19)
        whole = np.arange(301 * 170).reshape(301, 170)
        x = hs.dtensor_from_local(whole + rank, line, terms.placements, shape=whole.shape)
        assert (hs.reshard(x, plan).local == 36 * whole + sum(range(36))).all()
    """
    succeed(36, *code(text), cwd=tmp_path, seconds=280)


@pytest.mark.parametrize(("tags", "env"), [(1, {}), (3, NO_SEGMENTS)])
def test_groups_keep_apart_however_few_tags_there_are(tags, env, tmp_path):
    text = f"""{FEW_TAGS.format(tags=tags)}
        import itertools, random
        rank = hs.get_rank()
        groups = [g for n in (2, 3, 4) for g in itertools.combinations(range(4), n) if rank in g]
        for turn in range(3):
            random.Random(10 * turn + rank).shuffle(groups)
            sizes = itertools.product(groups, (3, 400_000))
            arrays = {{(g, n): np.full(n, hash(g) % 99 + rank) for g, n in sizes}}
            tasks = [
                hs.all_reduce(array, group=hs.ProcessMesh(group), async_op=True)
                for (group, _), array in arrays.items()
            ]
            hs.save("a.h5", {{"turn": turn}}, async_op=True)
            for task in tasks[::-1]:
                task.wait()
            for (group, _), array in arrays.items():
                assert (array == hash(group) % 99 * len(group) + sum(group)).all()
            assert hs.load("a.h5") == {{"turn": turn}}
        used = [opened.tag for opened in current_job().openings.by_key.values()]
        assert None in used and len(set(used) - {{None}}) == len(used) - used.count(None)
    """
    succeed(4, *code(text), env=env, cwd=tmp_path)


def test_a_rank_that_exits_is_noticed_by_a_group_without_a_tag():
    text = f"""{FEW_TAGS.format(tags=1)}
        hs.barrier()
        x = hs.zeros(4, hs.ProcessMesh([0, 1]), [hs.Shard(0)])
        for _ in range(1 + hs.get_rank()):
            hs.reshard(x, x.mesh, [], tag=1)
    """
    status, output = launch(2, *code(text), env=NO_SEGMENTS)
    assert status and "reshard waits for rank 0, which has exited" in output, output
