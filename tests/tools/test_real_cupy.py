"""What the installed CuPy and NVRTC can show without a card or the emulator.

CI runs this with the newest CuPy, and with the lowest that setup.cfg allows.
"""

import ast
import concurrent.futures
import functools
import inspect
import re

import oracle
import pytest
from launching import ROOT, code, launch, succeed

from hpcshard.device import tables
from hpcshard.layout.dtypes import DTYPES, accumulator
from hpcshard.plan.regions import Reduction

pytestmark = pytest.mark.cupy


def resolve(path):
    import cupy
    import cupyx

    root, *rest = path.split(".")
    return functools.reduce(getattr, rest, {"cupy": cupy, "cupyx": cupyx}[root])


def parameters(function):
    """The names of the parameters, from the signature or else from the documentation."""
    try:
        return set(inspect.signature(function).parameters) | set(
            re.findall(r"\w+", function.__doc__ or "")
        )
    except (TypeError, ValueError):
        return set(re.findall(r"\w+", function.__doc__ or ""))


def test_every_name_in_the_source_exists():
    used = {f"cupy.cuda.nvtx.{name}": set() for name in ("available", "RangeStart", "RangeEnd")}
    for path in (ROOT / "hpcshard").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            target = node.func if isinstance(node, ast.Call) else node
            if isinstance(target, ast.Attribute):
                name = re.sub(r"^(\w+(\(\w*\))?\.)*xp\.", "cupy.", ast.unparse(target))
                if re.fullmatch(r"cupyx?(\.\w+)+", name):
                    used.setdefault(name, set()).update(
                        k.arg for k in getattr(node, "keywords", ()) if k.arg
                    )
    assert {"cupy.cuda.PinnedMemory", "cupy.from_dlpack", "cupy.matmul"} <= used.keys()
    for name, keywords in used.items():
        assert keywords - {"out"} <= parameters(resolve(name)), name


def variants():
    from hpcshard.device.kernels import random_variant

    adding = Reduction("sum", DTYPES["bfloat16"], 2)
    for axes in tables.CAPACITIES:
        yield from (("boxes.cu", tables.variant_of(axes, how)) for how in (None, adding))
    for width in (1, 2, 4, 8, 16):
        yield "boxes.cu", tables.variant_of(4, None, width)
        yield "boxes.cu", tables.variant_of(4, adding, max(width, 2))
    for names in ("float16", "float64"), ("float32", "float8_e5m2"), ("complex128", "complex64"):
        to, source = map(DTYPES.get, names)
        yield "boxes.cu", tables.variant_of(4, Reduction("sum", to, 1, source=source))
    for name in oracle.DTYPES:
        for op in oracle.ops_for(name):
            yield "boxes.cu", tables.variant_of(4, Reduction(op, DTYPES[name], 2))
        if accumulator(DTYPES[name]).kind == "f":
            yield "random.cu", random_variant(DTYPES[name])


def compile_with_nvrtc(file, variant, capability):
    """Return the PTX."""
    from cupy.cuda import nvrtc

    from hpcshard.device.kernels import OPTIONS, source_of

    program = nvrtc.createProgram(source_of(file, variant), file, [], [])
    try:
        # CuPy adds the last option itself.
        options = [*OPTIONS, f"-arch=sm_{capability}", "--device-as-default-execution-space"]
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        pytest.fail(f"{file} {variant}: {nvrtc.getProgramLog(program)}")
    log = nvrtc.getProgramLog(program).strip("\0 \n").splitlines()
    assert nvrtc.getCUBIN(program) and all("deprecated" in line for line in log), variant
    return nvrtc.getPTX(program)


def test_nvrtc_compiles_every_variant_and_keeps_subnormal_values():
    cases = list(set(variants()))
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        compiled = threads.map(lambda case: compile_with_nvrtc(*case, 80), cases)
    for (file, variant), ptx in zip(cases, compiled, strict=True):
        assert file == "random.cu" or b".ftz" not in ptx, variant
    assert len(cases) > 50


@pytest.mark.parametrize("capability", [50, 61, 70, 120])
def test_nvrtc_compiles_for_the_oldest_cards_and_the_newest(capability):
    from hpcshard.device.kernels import random_variant

    adding = Reduction("sum", DTYPES["float16"], 2)
    for case in (
        ("boxes.cu", tables.variant_of(4, adding)),
        ("random.cu", random_variant(adding.dtype)),
    ):
        assert b".entry" in compile_with_nvrtc(*case, capability)


def test_cupy_takes_the_kernels_arguments():
    """It converts them before it calls CUDA, which then fails for want of a card or a kernel."""
    text = """
        import cupy
        from hpcshard.device import kernels, tables
        function = cupy.cuda.function.Function
        kernels._compiled = lambda *_: function.__new__(function)
        box = tables.Box((4,), [tables.View(0, offset, (4,), 4) for offset in (0, 16)])
        (table,) = tables.Launches([box], [0]).tables
        kernels.launch("boxes.cu", table.variant, table.blocks, table.argument(np.zeros(1, int)))
    """
    status, output = launch(None, *code(text))
    assert status and re.search("CUDA(Runtime|Driver)Error", output.splitlines()[-1]), output


def test_installed_cupy_changes_nothing_on_a_machine_without_a_gpu():
    hidden = {"HPCSHARD_DEVICE": None, "CUDA_VISIBLE_DEVICES": ""}
    text = "print(hs.zeros(1, hs.ProcessMesh([0]), []).device, 'cupy' in sys.modules)"
    assert succeed(None, *code(text), env=hidden) == "cpu True\n"
    status, output = launch(None, *code("hs.init(device='cuda')"), env=hidden)
    assert status and re.search("NVIDIA driver is missing|no GPU is visible", output)
