"""Other programs' weights: strict="targets", and rename into parts of a target."""

import numpy as np
import oracle
import pytest
from job import RANK, S0, S1, SIZE, P, R, check, check_tensor, grid, line, put, ranks

import hpcshard as hs

TOLD = TypeError, ValueError, hs.RankError
WHOLE = oracle.numbered((4, 12, 5))
S2, s_ = hs.Shard(2), np.s_
SECTIONS = hs.Shard(1, sections=(6, 4, 2), unit=2)
CUTS = {
    "fused": [s_[:, :6], s_[:, 6:10], s_[:, 10:]],
    "stacked": [0, 1, -2, s_[3, ...]],
    "stacked and fused": [s_[k, at] for k in range(4) for at in (s_[:6], s_[6:])],
    "interleaved": [s_[:, 0:6:2], s_[:, 1:6:2], s_[:, 6:]],
    "single rows": [*(s_[:, k] for k in range(12)), s_[:, 3:3]],
    "uneven": [s_[:1, :, 1:], s_[1:, :, 1:], s_[..., 0]],
    "whole": [...],
}


def layouts():
    yield from ((line(), [p]) for p in (S0, S1, S2, R, P, SECTIONS, hs.Shard(1, unit=5)))
    yield from ((grid(), p) for p in ([S0, S1], [S1, S1], [R, S0], [S0, S0], [SECTIONS] * 2))
    yield grid(), [hs.Shard(1, order=1), hs.Shard(1, order=0)]
    yield hs.ProcessMesh([SIZE - 1]), [S0]


def save_parts(path, cuts):
    hs.save(path, {f"p{k}": WHOLE[index].copy() for k, index in enumerate(cuts)})
    return {f"p{k}": ("w", index) for k, index in enumerate(cuts)}.get


@pytest.mark.parametrize("name", CUTS)
def test_parts_fill_a_target_of_any_layout(shared, name):
    rename = save_parts(shared / "a.safetensors", CUTS[name])
    for mesh, placements in layouts():
        w = hs.zeros(WHOLE.shape, mesh, placements, dtype=WHOLE.dtype)
        hs.load_into(shared / "a.safetensors", {"w": w}, rename=rename)
        check_tensor(hs.reshard(w, line(), [R]) if P in placements else w, WHOLE)
    state = hs.load_into(shared / "a.safetensors", {"w": put(0 * WHOLE)}, rename=rename)
    check(state["w"], WHOLE)


def test_parts_go_with_casts_nested_states_and_indices(shared):
    padded = np.pad(WHOLE[2:], [(0, 0), (0, 3), (0, 0)])
    hs.save(shared / "a.h5", {"experts": [WHOLE[0], WHOLE[1]], "rest": padded, "step": 3})
    w = hs.zeros(WHOLE.shape, line(), [hs.Shard(2, block=1)], dtype="complex128")
    names = {"experts/0": ("m/0", 0), "experts/1": ("m/0", 1), "rest": ("m/0", s_[2:])}
    state = hs.load_into(
        shared / "a.h5",
        {"m": [w], "step": 0},
        rename=lambda path: names.get(path, path),
        index={"rest": s_[:, :12]},
        cast=True,
    )
    assert state["step"] == 3
    check_tensor(w, WHOLE.astype("complex128"))


@ranks(2)
def test_pipeline_stages_move_their_large_arrays_side_by_side(shared):
    def stage(rank):
        return np.arange(rank, rank + (rank + 3) * 400_000.0)

    def state(array):
        return {f"stage{RANK}": put(array), "all": hs.shard_tensor(array[:1] * 0, line(), [S0])}

    hs.save(shared / "a.h5", state(stage(RANK)))
    check(hs.load_into(shared / "a.h5", state(0 * stage(RANK)))[f"stage{RANK}"], stage(RANK))
    check(hs.load(shared / "a.h5", keys="stage0")["stage0"], stage(0))


@ranks(2)
def test_only_the_holder_of_an_expert_reads_it(shared):
    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    expert = np.ones((256, 1024), np.float32)
    hs.save(shared / "a.safetensors", {str(k): k * expert for k in range(2 * SIZE)})
    w = hs.zeros((2 * SIZE, *expert.shape), line(), [S0])
    for _ in range(2):  # the first load also imports modules
        before = bytes_read()
        hs.load_into(shared / "a.safetensors", {"w": w}, rename=lambda k: ("w", int(k)))
    assert 2 <= (bytes_read() - before) / expert.nbytes < 2.1
    check(w.local, np.stack([k * expert for k in (2 * RANK, 2 * RANK + 1)]))


@pytest.mark.parametrize("strict", [True, "targets", False])
def test_parts_that_do_not_fill_a_target_once_are_refused(shared, strict):
    hs.save(shared / "a.h5", {"a": WHOLE[:2], "b": WHOLE[2:]})
    w = hs.zeros(WHOLE.shape, line(), [S1], dtype=WHOLE.dtype)
    for a, b, text in [
        (s_[:2], ("w", s_[1:3]), r"'a' at \[0:2, 0:12, 0:5\] and 'b' at \[1:3, .* overlap"),
        (s_[::2], ("w", s_[::3]), "overlap"),
        (s_[:2], None, "the parts of 'w' leave 120 of its 240 elements unfilled"),
        (s_[:2], "w", "rename puts both 'a' and 'b' at 'w'"),
        (s_[:2], "w/x", "rename puts both 'a' and 'b' at 'w'"),
        (s_[:1], ("w", s_[1:]), r"'a' is \w+ \(1, 12, 5\) in the state's 'w'\[0:1, .*\(2, 12, 5\)"),
        (s_[:2], ("w", 4), r"gives 'b' the index 4, which does not fit 'w' of shape \(4, 12, 5\)"),
        (s_[:2], ("w", [2, 3]), "an index has integers, slices"),
        (s_[:2], ("w", s_[:1:-1]), "slices with positive steps"),
        (s_[:2], ("w",), r"a path or None.*give \(path, index\)"),
        (s_[:2], (None, 1), r"a path or None.*give \(path, index\)"),
    ]:
        with pytest.raises(TOLD, match=text):
            rename = {"a": ("w", a), "b": b}.get
            hs.load_into(shared / "a.h5", {"w": w}, rename=rename, strict=strict)
    with pytest.raises(TOLD, match="'w' is a tensor in the file, so the state needs"):
        rename = {"a": ("w", s_[:2]), "b": ("w", s_[2:])}.get
        hs.load_into(shared / "a.h5", {"w": None}, rename=rename, strict=strict)
    check_tensor(w, 0 * WHOLE)


@ranks(2)
def test_a_part_may_not_cut_across_sections_or_blocks(shared):
    rename = save_parts(shared / "a.h5", [s_[:, :8], s_[:, 8:]])
    for placement in (SECTIONS, hs.Shard(1, block=1)):
        w = hs.zeros(WHOLE.shape, line(), [placement], dtype=WHOLE.dtype)
        with pytest.raises(TOLD, match=r"cannot fill \[0:4, 0:8, 0:5\] of 'w'.*within one section"):
            hs.load_into(shared / "a.h5", {"w": w}, rename=rename)


def test_strict_targets_ignores_the_files_other_keys_but_none_of_the_states(shared):
    hs.save(shared / "a.h5", {"w": WHOLE, "rope": np.ones(3), "moments": {"w": WHOLE}})
    w = hs.zeros(WHOLE.shape, line(), [S1], dtype=WHOLE.dtype)
    for state, strict, text in [
        ({"w": w}, True, "2 items that the state lacks.*strict='targets'"),
        ({"w": w, "bias": put(np.zeros(3))}, "targets", "the file has no 'bias'"),
        ({"w": w, "step": 0}, "targets", "the file has no 'step'"),
        ({"w": w, "moments": {}}, "targets", "'moments' is an empty dict"),
        ({"w": w}, "target", "strict must be True, False or 'targets', not 'target'"),
    ]:
        with pytest.raises(TOLD, match=text):
            hs.load_into(shared / "a.h5", state, strict=strict)
    check_tensor(w, 0 * WHOLE)
    hs.load_into(shared / "a.h5", {"w": w, "tied": w}, strict="targets")
    check_tensor(w, WHOLE)
