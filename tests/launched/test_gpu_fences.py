"""Every wait for the GPU is needed: without any one of them, a test fails on the emulator."""

import re
import shutil

import pytest
from launching import ROOT, code, launch

pytestmark = pytest.mark.emulator

WAITS = re.compile(
    r"^ +(\S+\.(synchronize|wait_event)\(.*|while .*not (fence.done|worker.has_its_inputs..):"
    r"|yield from (settle|wait_for_inputs)\(.*|_order\(.*)$",
    re.M,
)
# For each wait in a file, in order: the test that needs it, and the transport.
NEEDED_BY = {
    "collectives/migration.py": [("holds_up and migrate", "auto")],
    "device/card.py": [("torchs_stream and cast", "auto")] * 2,
    "device/cuda.py": [("async_save", "auto"), ("conversion_tables", "auto")],
    "device/cuda_worker.py": [
        ("buffers_are_not_reused and larger", "messages"),
        ("buffers_are_not_reused and equal", "messages"),
        ("never_overtakes", "auto"),
        ("buffers_are_not_reused and host", "messages"),
        ("pinned_array", "auto"),
    ],
    "engine/cuda_ipc.py": [("left_alone and one", "auto")],
    "engine/ipc_buffers.py": [("ordered_after", "auto")],
    "engine/request.py": [("holds_up and reshard", "auto"), ("task_keeps_its_stream", "messages")],
    "engine/transport.py": [
        ("ordered_after", "auto"),
        ("task_keeps_its_stream", "messages"),
        ("holds_up and migrate", "auto"),
    ],
}
ACKNOWLEDGEMENTS = {
    "[*requests, *earlier_requests], [*peers, *earlier_peers]": ("requests, peers", "many"),
    "yield from self.group.wait(self._acknowledge())": ("self._acknowledge()", "one"),
}


def mutants():
    """Leave out, in turn, every wait for the GPU and every wait for a reader of a send buffer."""
    for path in sorted((ROOT / "hpcshard").rglob("*.py")):
        text, name = path.read_text(), str(path.relative_to(ROOT / "hpcshard"))
        pairs = zip(WAITS.finditer(text), NEEDED_BY.get(name, []), strict=True)
        for number, (found, needed_by) in enumerate(pairs):
            nothing = "while False:" if found[1].startswith("while") else "yield from ()"
            nothing = nothing if "yield" in found[1] or "while" in found[1] else "pass"
            mutant = text[: found.start(1)] + nothing + text[found.end(1) :]
            yield pytest.param(name, mutant, *needed_by, id=f"{name}:{number}")
    name = "engine/cuda_ipc.py"
    for wait, (without, case) in ACKNOWLEDGEMENTS.items():
        mutant = (ROOT / "hpcshard" / name).read_text().replace(wait, without)
        yield pytest.param(
            name, mutant, f"left_alone and {case}", "auto", id=f"acknowledgements:{case}"
        )


@pytest.mark.parametrize(("name", "mutant", "test", "transport"), list(mutants()))
def test_removing_any_fence_fails_a_test(tmp_path, name, mutant, test, transport):
    shutil.copytree(ROOT / "hpcshard", tmp_path / "hpcshard")
    (tmp_path / "hpcshard" / name).write_text(mutant)
    runner = """
        import pytest
        from hpcshard.engine.ipc_buffers import IpcBuffers

        def late(*args, try_out=IpcBuffers._try_out):
            time.sleep(0.2 * hs.get_rank())  # in step, each would write its token just in time
            try_out(*args)

        IpcBuffers._try_out = late
        sys.exit(pytest.main(sys.argv[1:]))
    """
    files = [ROOT / "tests/ranks" / name for name in ("test_device.py", "test_streams.py")]
    args = "-x", "--device=emulator", *files, "-k", test
    env = {"PYTHONPATH": str(tmp_path), "HPCSHARD_DEVICE": None, "HPCSHARD_TRANSPORT": transport}
    status, output = launch(2, "-m", "mpi4py", *code(runner), *args, cwd=tmp_path, env=env)
    assert status and re.search(
        "Arrays are not equal|gave wrong values|has waited for the busy", output
    ), output
