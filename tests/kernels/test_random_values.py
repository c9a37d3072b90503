import numpy as np
import pytest

import hpcshard as hs

ALONE = hs.ProcessMesh([0])


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("shape", [(), (0, 3), (1000,), (31, 5, 67)])
def test_the_gpu_gives_the_hosts_values(dtype, shape):
    for distribution in ("uniform", "normal"):
        options = {"seed": 2**70 + 5, "distribution": distribution, "dtype": dtype}
        host = hs.random(shape, ALONE, [], device="cpu", **options).local
        gpu = hs.random(shape, ALONE, [], device="cuda", **options).to("cpu").local
        if distribution == "normal" and dtype == "float64":  # another logarithm and cosine
            np.testing.assert_allclose(gpu, host, rtol=1e-14)
        else:
            assert gpu.tobytes() == host.tobytes()
