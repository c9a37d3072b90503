"""The programs in jobs/."""

import re

import h5py
import netCDF4
import numpy as np
import oracle
import pytest
import safetensors.numpy
from launching import EMULATOR, ROOT, code, launch, succeed

JOBS = ROOT / "jobs"
DEVICES = pytest.mark.parametrize(
    "env", [{}, pytest.param(EMULATOR, marks=pytest.mark.emulator)], ids=["cpu", "emulator"]
)


def number(label, output):
    return float(re.search(rf"{label}: (\S+)", output)[1])


@pytest.mark.parametrize("source", [None, "safetensors", "hdf5"])
def test_roundtrip(tmp_path, source):
    arrays = {
        "a": oracle.values((5, 3, 4), "bfloat16"),
        "b": np.array([np.nan, -0.0]),
        "c": np.array(3),
    }
    if source == "safetensors":
        safetensors.numpy.save_file(arrays, tmp_path / source)
    elif source == "hdf5":
        del arrays["a"]
        with h5py.File(tmp_path / source, "w") as file:
            file.update(arrays)
    args = [tmp_path / "out" / "a.h5", *(["--input", tmp_path / source] if source else [])]
    assert "4 ranks saved" in succeed(4, JOBS / "roundtrip.py", "save", *args)
    assert "every value is the same" in succeed(3, JOBS / "roundtrip.py", "restore", *args)
    with h5py.File(args[0]) as file:
        for name, array in arrays.items() if source else ():
            assert file["tensors"][name][()].tobytes() == array.tobytes()


def test_roundtrip_of_a_missing_file_says_so_once(tmp_path):
    status, output = launch(
        2, JOBS / "roundtrip.py", "save", tmp_path / "a.h5", "--input", "nothing"
    )
    assert status and output.count("there is no such file") == 1 and "Traceback" not in output


@DEVICES
def test_the_simulation_is_right_and_resumes_on_another_mesh(tmp_path, env):
    def run(ranks, folder, steps):
        args = (
            tmp_path / folder,
            "--shape",
            21,
            19,
            14,
            "--steps",
            steps,
            "--save-every",
            4,
            "--check",
        )
        return succeed(ranks, JOBS / "simulation.py", *args, env=env)

    run(4, "resumed", 9)
    output = run(3, "resumed", 20)
    assert "starting at step 9 on (x=1, y=3)" in output
    assert number("analytic solution", output) < 2e-3 and number("numpy.fft", output) < 1e-10
    run(1, "straight", 20)
    with (
        h5py.File(tmp_path / "resumed/step-000000020.h5") as a,
        h5py.File(tmp_path / "straight/step-000000020.h5") as b,
    ):
        np.testing.assert_allclose(a["u"], b["u"], rtol=0, atol=1e-13)
        last = a["u"][()]
    times = []
    for path in sorted((tmp_path / "resumed/output").iterdir()):
        with netCDF4.Dataset(path) as file:
            times.append(float(file["time"][0]))
            dims, field = file["u"].dimensions, file["u"][0]
    assert times == pytest.approx(np.array([4, 8, 9, 12, 16, 20]) * 2 / 21**2)
    assert dims == ("time", "x", "y", "z") and (field == last).all()


REFERENCE = """
    def normal(shape, seed):
        one = hs.ProcessMesh([0])
        return hs.random(shape, one, [], seed=seed, distribution="normal", dtype=float).local

    def forward(seed):
        x = normal((50, 10), seed)
        h = np.tanh(x @ w[0])
        return x, h, h @ w[1] - np.sin(x @ normal((10, 3), 0) / 3)

    w = [normal((10, 31), 1) / 10**0.5, normal((31, 3), 2) / 31**0.5]
    m, v = [0, 0], [0, 0]
    for t in range(1, 31):
        x, h, e = forward(100 + t)
        for k, g in enumerate([x.T @ (e @ w[1].T * (1 - h * h)) / 75, h.T @ e / 75]):
            m[k], v[k] = 0.9 * m[k] + 0.1 * g, 0.999 * v[k] + 0.001 * g * g
            w[k] = w[k] - 0.02 * m[k] / (1 - 0.9**t) / (np.sqrt(v[k] / (1 - 0.999**t)) + 1e-8)
        if t % 10 == 0:
            print(f"step {t}: training loss {np.mean(e**2)}")
            print(f"step {t}: evaluation loss {np.mean(forward(99)[2] ** 2)}")
"""


@DEVICES
def test_training_matches_one_process_and_resumes_on_another_mesh(tmp_path, env):
    def losses(output):
        return {
            key: float(value) for key, value in re.findall(r"(step \d+: \w+) loss (\S+)", output)
        }

    output = succeed(5, JOBS / "train.py", tmp_path, "--dp", 2, "--tp", 2, "--steps", 15, env=env)
    output += succeed(5, JOBS / "train.py", tmp_path, "--dp", 3, "--tp", 1, "--steps", 30, env=env)
    expected = losses(succeed(None, *code(REFERENCE)))
    assert len(expected) == output.count("loss") == 6
    assert losses(output) == pytest.approx(expected, rel=1e-9)
    assert expected["step 30: evaluation"] < expected["step 10: evaluation"]


@DEVICES
def test_gpt2_is_laid_out_for_2_and_restored_for_3_and_4(tmp_path, env):
    width, rng = 12 * 64, np.random.default_rng(0)
    shapes = {"ln_1": (width,), "ln_2": (width,), "attn.c_attn": (width, 3 * width)}
    shapes |= {"attn.c_proj": (width, width), "mlp.c_fc": (width, 50), "mlp.c_proj": (50, width)}
    weights = {"transformer.wte.weight": np.ones((7, width), "float32")}
    for name, shape in shapes.items():
        weights[f"transformer.h.0.{name}.weight"] = rng.normal(
            0, shape[0] ** -0.5 if shape[1:] else 1, shape
        ).astype("float32")
        weights[f"transformer.h.0.{name}.bias"] = rng.normal(0, 0.1, shape[-1]).astype("float32")
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    for ranks, more in ((2, ["--weights", tmp_path / "model.safetensors"]), (3, []), (4, [])):
        output = succeed(ranks, JOBS / "gpt2.py", tmp_path / "gpt2.h5", *more, env=env)
        assert f"sections=(768, 768, 768))] on (tp={ranks})" in output
        assert number("unsharded block", output) < 1e-5


def test_ffts_do_without_scipy():
    text = """
    sys.modules["scipy"] = None
    real, imaginary = np.random.default_rng(0).normal(size=(2, 6, 5, 512)).astype("float32")
    for whole, transform in (real, np.fft.rfftn), (real + 1j * imaginary, np.fft.fftn):
        x = hs.shard_tensor(whole, hs.ProcessMesh([0, 1]), [hs.Shard(0)])
        plan = hs.plan_fft(x.layout, x.dtype, norm="ortho")
        y = plan.forward(x)
        for found, expected in (y, transform(whole, norm="ortho")), (plan.backward(y), whole):
            np.testing.assert_allclose(hs.unshard_dtensor(found), expected, 0, 1e-5, strict=True)
    try:
        hs.plan_fft(x.layout, x.dtype, kinds="dct2").forward(x)
    except ImportError as error:
        print(error)
    """
    assert "a dct2 needs SciPy" in succeed(2, *code(text))
