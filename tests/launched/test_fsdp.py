"""jobs/fsdp.py, and the examples of the manual's page on models."""

import re
import runpy
import textwrap

import pytest
from launching import ROOT, code, succeed

pytestmark = pytest.mark.peer

JOB = ROOT / "jobs" / "fsdp.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def losses(output):
    found = re.findall(r"^(step \d+|serving).* loss (\S+)$", output, re.M)
    return {label: float(number) for label, number in found}


def test_the_job_resumes_on_another_size_with_the_losses_of_one_process(tmp_path):
    import safetensors.torch
    import torch

    folder = tmp_path / "a run"
    found = losses(succeed(2, JOB, folder, "--steps", 12, "--tp", 1, env=LOOPBACK))
    found |= losses(output := succeed(4, JOB, folder, "--steps", 20, env=LOOPBACK, seconds=120))
    assert "step 10" not in output

    job, expected = runpy.run_path(str(JOB)), {}
    model = job["new_model"]()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(1, 21):
        (loss := job["loss_of"](model, job["Batches"]()[step])).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (10, 12, 20):
            expected[f"step {step}"] = loss.item()
    expected["serving"] = job["loss_of"](model, job["Batches"]()[0]).item()
    assert found == pytest.approx(expected, rel=1e-9)
    exported = safetensors.torch.load_file(folder / "model.safetensors")
    torch.testing.assert_close(exported, dict(model.state_dict()), rtol=1e-9, atol=1e-12)


def test_the_examples_run(tmp_path):
    page = (ROOT / "docs" / "models.rst").read_text()
    blocks = re.findall(r"^\.\. code-block:: python3\n((?:\n| .*\n)+)", page, re.M)
    script, *others = map(textwrap.dedent, blocks)
    others = [block for block in others if "dcp.load" not in block]  # tests/ranks runs that
    assert len(others) == 6

    def run(steps, *blocks):
        program = "\n".join([*blocks, "dist.destroy_process_group()"])
        return succeed(2, *code(program), steps, env=LOOPBACK, cwd=tmp_path, seconds=120)

    whole = losses(run(15, script))
    (tmp_path / "run" / "step-000000015.h5").unlink()
    assert len(whole) == 3 and losses(run(15, script, *others)) == {"step 15": whole["step 15"]}


def test_servers_get_each_steps_weights(tmp_path):
    job = ROOT / "jobs" / "weight_push.py"
    output = succeed(4, job, tmp_path, "--steps", 3, env=LOOPBACK, seconds=120)
    trained, served = (
        [float(loss) for loss in re.findall(rf"{who}'s loss (\S+)", output)]
        for who in ("trainer", "server")
    )
    assert len(trained) == 4 and trained[-1] < trained[0] - 0.5
    assert served == pytest.approx(trained, abs=0.02)
