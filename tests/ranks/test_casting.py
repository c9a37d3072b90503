"""load_into(cast=True) rounds values, and refuses to destroy them."""

import numpy as np
import oracle
import pytest
from job import LAST, RANK, S0, S1, WORLD, check, check_tensor, line, put

import hpcshard as hs

TOLD = TypeError, ValueError, hs.RankError


def blank(placement=S0, dtype="float32", shape=(5, 3)):
    return hs.zeros(shape, line(), [placement], dtype=dtype)


def test_cast(shared, driver):
    pairs = {
        "narrower": ("float32", "bfloat16"),
        "wider": ("bfloat16", "float64"),
        "narrow": ("float8_e4m3fn", "float8_e5m2"),
        "whole": ("float64", "int16"),
        "complex": ("int8", "complex64"),
        "same": ("int64", "int64"),
    }
    values = np.random.default_rng(0).normal(size=(5, 3)) * 40
    stored = {name: values.astype(old) for name, (old, _) in pairs.items()}
    hs.save(shared / "a.h5", stored | {"plain": values})
    state = {name: blank(S1, new) for name, (_, new) in pairs.items()}
    state["plain"] = put(np.zeros((5, 3), "float16"))
    with pytest.raises(TOLD, match="'narrower' is bfloat16.*float32.*cast=True converts it"):
        hs.load_into(shared / "a.h5", state)
    hs.load_into(shared / "a.h5", state, cast=True, driver=driver)
    for name, (_, new) in pairs.items():
        check_tensor(state[name], stored[name].astype("float64").astype(new))
    check(state["plain"], values.astype("float16"))


@pytest.mark.once
def test_cast_in_several_blocks_with_an_index_and_any_order_of_bytes(shared):
    whole = oracle.numbered((1500, 1700), "int16")
    if RANK == 0:
        np.save(shared / "x.npy", np.asfortranarray(whole.astype(">i2")))
    WORLD.Barrier()
    x = blank(S0, "float64", whole[3:, ::2].shape)
    hs.load_into(shared / "x.npy", {"x": x}, cast=True, index={"x": np.s_[3:, ::2]})
    check_tensor(x, whole[3:, ::2].astype("float64"))


@pytest.mark.once
def test_cast_keeps_checking(shared):
    path = shared / "a.h5"
    hs.save(path, {"x": np.full(4, 1e30), "z": np.ones(2, "complex64")})
    with pytest.raises(TOLD, match=r"'z' is float32 \(2,\) in the state, but complex64"):
        hs.load_into(path, {"z": np.zeros(2, "float32")}, cast=True, strict=False)
    state = hs.load_into(path, {"x": np.zeros(4, "float32")}, cast=True, strict=False)
    check(state["x"], np.full(4, 1e30, "float32"))
    if RANK == 0:
        path.write_bytes(path.read_bytes().replace(np.full(4, 1e30).tobytes(), bytes(32)))
    WORLD.Barrier()
    with pytest.raises(hs.CheckpointError, match="'x'.* is damaged"):
        hs.load_into(path, state, cast=True, strict=False)


@pytest.mark.parametrize(
    ("old", "value", "new"),
    [
        ("float32", 500, "float8_e4m3fn"),
        ("float32", -np.inf, "float8_e4m3fn"),
        ("float32", 0, "float8_e8m0fnu"),
        ("float64", 1e6, "float16"),
        ("float64", 1e39, "bfloat16"),
        ("int32", 70000, "float16"),
        ("complex128", 1e300j, "complex64"),
        ("float64", 1e6, "int8"),
        ("float64", 2.0**63, "int64"),
        ("bfloat16", np.nan, "int32"),
        ("float32", np.nan, "bool"),
        ("int64", 128, "int8"),
        ("int8", -1, "uint64"),
        ("uint64", 2**63, "int64"),
    ],
)
def test_a_value_that_the_target_cannot_hold(shared, old, value, new):
    values = np.ones(5, old)
    values[-1] = value
    hs.save(shared / "a.h5", {"w": values})
    with pytest.raises(ValueError, match=f"'w' has the value .*, which {new} cannot hold"):
        hs.load_into(shared / "a.h5", {"w": blank(S0, new, (5,))}, cast=True)
    part = blank(S0, new, (4,))
    hs.load_into(shared / "a.h5", {"w": part}, cast=True, index={"w": np.s_[:4]})
    check_tensor(part, np.ones(4, new))


@pytest.mark.once
def test_values_at_the_edge_of_a_dtype_fit(shared):
    cases = {
        "float16": [65519, -np.inf, np.nan, 1e-30],
        "float8_e4m3fn": [460, np.nan, 1e-30],
        "int8": [127.9, -128.9],
        "uint8": [-0.5, 255],
        "int64": [-(2.0**63)],
        "bool": [255, 0],
        "bfloat16": [0, 0],
    }
    stored = {new: np.array(values, "float64") for new, values in cases.items()}
    hs.save(shared / "a.h5", stored)
    state = {new: blank(S0, new, values.shape) for new, values in stored.items()}
    for new, x in hs.load_into(shared / "a.h5", state, cast=True).items():
        check_tensor(x, stored[new].astype(new))


def test_underflow_is_rounding(shared):
    hs.save(shared / "a.h5", {"bias": np.float32([1e-10, -1e-12])})
    state = hs.load_into(shared / "a.h5", {"bias": np.ones(2, "float16")}, cast=True)
    check(state["bias"], np.float16([0.0, -0.0]))


@pytest.mark.once
def test_restore_does_not_take_an_overflow_for_damage(shared):
    with hs.CheckpointManager(shared) as manager:
        for step in 1, 1000:
            manager.save(step, {"w": np.full(3, step)})
        with pytest.raises(ValueError, match="'w' has the value 1000"):
            manager.restore(into={"w": put(np.zeros(3, "int8"))}, cast=True)
        assert manager.latest_step() == 1000


@pytest.mark.parametrize(
    ("weight", "dtype", "scale"),
    [
        ("fc.weight", "float8_e4m3fn", "fc.weight_scale"),
        ("fc.weight", "float8_e4m3fn", "fc.weight_scale_inv"),
        ("fc.weight", "float8_e5m2", "fc.scale_weight"),
        ("fc.weight", "int8", "fc.SCB"),
        ("fc.weight._data", "int8", "fc.weight._scale"),
        ("experts.up_blocks", "uint8", "experts.up_scales"),
        ("w", "float8_e4m3fn", "scale"),
    ],
)
def test_a_quantised_weight_needs_its_scale(shared, weight, dtype, scale):
    path, w = shared / "a.safetensors", blank()
    stored = {weight: np.full((5, 3), 64, dtype), scale: np.float32([1 / 64])}
    hs.save(path, stored | {"fc.input_scale": np.ones(1)})
    for options in {}, {"strict": False}, {"keys": [weight]}, {"rename": {weight: weight}.get}:
        with pytest.raises(ValueError, match=f"'{weight}' is quantised.*'{scale}'"):
            hs.load_into(path, {weight: w}, cast=True, **options)
    check_tensor(w, np.zeros((5, 3), "float32"))
    state = {weight: w} | ({scale: np.zeros(1)} if RANK == LAST else {})
    hs.load_into(path, state, cast=True, strict=False)
    check_tensor(w, np.full((5, 3), 64, "float32"))
    same = hs.load_into(path, {weight: blank(S1, dtype)}, cast=True, keys=[weight])
    check_tensor(same[weight], stored[weight])


@pytest.mark.once
def test_what_only_looks_quantised_is_cast(shared):
    stored = {
        "images": np.full(3, 2, "uint8"),
        "norm": {"weight": np.full(3, 2, "float16"), "scale": np.ones(3)},
        "fc": {"weight": np.full(3, 2, "float8_e4m3fn"), "input_scale": np.ones(1)},
    }
    hs.save(shared / "a.h5", stored | {"scale": 2.0, "loss_scale": 8.0})
    arrays = [put(np.zeros(3)) for _ in range(3)]
    state = {"images": arrays[0], "norm": {"weight": arrays[1]}, "fc": {"weight": arrays[2]}}
    hs.load_into(shared / "a.h5", state, cast=True, strict=False)
    for array in arrays:
        check(array, np.full(3, 2.0))
