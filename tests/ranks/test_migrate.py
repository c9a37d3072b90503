"""migrate, against selecting the rows from all ranks' arrays."""

import numpy as np
import oracle
import pytest
from job import LAST, RANK, SIZE, WORLD, check, line, put, ranks

import hpcshard as hs

PARTICLE = np.dtype([("id", "u1"), ("x", "f8", 3), ("name", "U2")], align=True)


def destinations(count, members=range(SIZE)):
    """Those of every rank. The second has no rows, and the last of three or more gets none."""
    rng, targets = np.random.default_rng(count), members[: max(len(members) - 1, 2)]
    return {r: rng.choice(targets, 0 if r == 1 else count + r) for r in sorted(members)}


def arrived(rows, dests):
    return np.concatenate([rows(rank, len(dest))[dest == RANK] for rank, dest in dests.items()])


def numbered(rank, count):
    return oracle.numbered((count, 3), "float64") + rank / 64


@pytest.mark.parametrize("count", [0, 7, 150_000])
def test_rows_arrive_by_source_and_in_order(count):
    dests = destinations(count)
    rows = put(numbered(RANK, len(dests[RANK])))
    check(hs.migrate(rows, put(dests[RANK])), arrived(numbered, dests))
    check(rows, numbered(RANK, len(dests[RANK])))


def test_a_dict_of_any_dtypes_and_memory_orders():
    def particles(rank, count):
        return np.array([(k, (rank, k, 0.5), f"é{rank}") for k in range(count)], PARTICLE)

    makers = {
        "x": numbered,
        "id": lambda rank, count: np.arange(count, dtype="int8") + rank,
        "mass": lambda rank, count: oracle.values((count, 2, 2), "bfloat16", rank),
        "nothing": lambda rank, count: np.zeros((count, 0)),
        "born": lambda rank, count: np.arange(rank, rank + count).astype("datetime64[s]"),
        0: particles,
    }
    dests, keys = destinations(9), list(makers)[:: 1 if RANK % 2 else -1]
    arrays = {key: makers[key](RANK, len(dests[RANK])) for key in keys}
    arrays |= {"id": put(arrays["id"]), "x": arrays["x"].astype(">f8", order="F")}
    arrays[0] = arrays[0].repeat(2)[::2]
    task = hs.migrate(arrays, dests[RANK].tolist(), async_op=True)
    found = task.wait()
    assert list(found) == keys
    for key, maker in makers.items():
        expected = arrived(maker, dests)
        if key in (0, "born"):
            assert found[key].dtype == makers[key](0, 0).dtype and (found[key] == expected).all()
        else:
            check(found[key], expected)


def test_every_rank_sends_to_one():
    dests = {rank: np.full(30_000, LAST) for rank in range(SIZE)}
    check(hs.migrate(put(numbered(RANK, 30_000)), dests[RANK]), arrived(numbered, dests))


def test_rows_that_all_stay():
    check(hs.migrate(put(numbered(RANK, 4)), np.full(4, RANK, "uint8")), numbered(RANK, 4))


@ranks(2)
def test_destinations_are_ranks_of_the_job_in_any_group():
    members = list(range(LAST, 0 if SIZE > 2 else -1, -1))
    dests = destinations(5, members)
    dest = dests.get(RANK, [])
    comm = WORLD.Split(RANK in members, -RANK)
    for group in (hs.ProcessMesh(members), *[comm] * (RANK in members)):
        found = hs.migrate(put(numbered(RANK, len(dest))), dest, group)
        check(found, arrived(numbered, dests) if RANK in members else None)
    comm.Free()


@ranks(2)
def test_only_rows_that_leave_are_sent():
    with hs.trace() as calls:
        hs.migrate(put(numbered(RANK, 5)), [RANK] * 3 + [(RANK + 1) % SIZE] * 2)
    assert [(call.name, call.bytes_sent) for call in calls] == [("migrate", 2 * 3 * 8)]


@ranks(2)
@pytest.mark.once
def test_a_mistake_on_one_rank_is_an_error_on_all():
    rows = np.zeros((2, 3))
    for arguments, message in (
        ((rows, [0, SIZE]), rf"dest\[1\] is {SIZE}, which is not in the group"),
        ((rows, [-1, 0]), r"dest\[0\] is -1"),
        ((rows, [0.0, 1.0]), "one integer rank for each row, but it is float64"),
        ((rows, 0), "one integer rank for each row"),
        ((rows, [0]), r"dest is for 1 rows, but arrays has shape \(2, 3\)"),
        ((rows.astype(object), [0, 0]), "whose values lie outside the array"),
        (({}, []), "at least one array"),
        ((rows.astype("f4"), [0, 0]), "disagree on the dtype of arrays"),
        ((rows[:, :2], [0, 0]), "disagree on the shape of a row"),
        (({"x": rows}, [0, 0]), "disagree on arrays"),
    ):
        with pytest.raises(hs.RankError, match=message):
            hs.migrate(*(arguments if RANK == LAST else (rows, [0, 0])))
    with pytest.raises(TypeError, match="cannot be recorded"):
        hs.migrate(hs.Program().input("x", 2, float), [0, 0], line())
