"""The real CuPy has every name and argument that hpcshard uses, or that the stand-in offers.

And the real NVRTC compiles every variant of the kernels.
"""

import ast
import concurrent.futures
import functools
import inspect
import json
import re

import oracle
import pytest
from launching import ROOT, STANDIN, code, launch, succeed

from hpcshard.device import tables
from hpcshard.layout.dtypes import DTYPES, accumulator
from hpcshard.plan.steps import Reduction

pytestmark = pytest.mark.cupy

OFFERED = """
    import inspect, json, types
    import cupy, cupyx

    EXCEPTIONS = "CUDARuntimeError CompileException".split()
    OWNERS = "ndarray cuda runtime Stream Event Device nvtx compiler function Module".split()

    def names(owner, path):
        for name, value in vars(owner).items():
            stranger = getattr(value, "__module__", "cupy").split(".")[0] not in ("cupy", "numpy")
            if (name[0] == "_" and not name.startswith("__")) or name in EXCEPTIONS:
                continue
            if inspect.isfunction(value) and not stranger:
                own = [p for p in inspect.signature(value).parameters.values() if p.kind == 1]
                plain = name[0] == "_" and name != "__init__"
                yield f"{path}.{name}", [] if plain else [p.name for p in own if p.name != "self"]
            elif isinstance(value, property):
                yield f"{path}.{name}", []
            elif name in OWNERS:
                yield from names(value, f"{path}.{name}")

    print(json.dumps(dict([*names(cupy, "cupy"), *names(cupyx, "cupyx")])))
"""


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


def test_the_stand_in_offers_nothing_that_cupy_lacks():
    offered = json.loads(succeed(None, *code(OFFERED), env=STANDIN))
    assert len(offered) > 100
    for path, arguments in offered.items():
        real = resolve(path.removesuffix(".__init__"))
        assert set(arguments) <= parameters(real), path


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
    for name in oracle.DTYPES:
        for op in oracle.ops_for(name):
            yield "boxes.cu", tables.variant_of(4, Reduction(op, DTYPES[name], 2))
        if accumulator(DTYPES[name]).kind == "f":
            yield "random.cu", random_variant(DTYPES[name])


def test_nvrtc_compiles_every_variant_and_keeps_subnormal_values():
    from cupy.cuda import nvrtc

    from hpcshard.device.kernels import OPTIONS, source_of

    def compiled(case):
        program = nvrtc.createProgram(source_of(*case), case[0], [], [])
        try:
            # CuPy adds the last option itself.
            options = [*OPTIONS, "-arch=sm_80", "--device-as-default-execution-space"]
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            pytest.fail(f"{case}: {nvrtc.getProgramLog(program)}")
        assert nvrtc.getCUBIN(program) and not nvrtc.getProgramLog(program).strip("\0 \n"), case
        assert case[0] == "random.cu" or b".ftz" not in nvrtc.getPTX(program), case

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert len(list(threads.map(compiled, set(variants())))) > 50


def test_installed_cupy_changes_nothing_on_a_machine_without_a_gpu():
    hidden = {"HPCSHARD_DEVICE": None, "CUDA_VISIBLE_DEVICES": ""}
    text = "print(hs.zeros(1, hs.ProcessMesh([0]), []).device, 'cupy' in sys.modules)"
    assert succeed(None, *code(text), env=hidden) == "cpu True\n"
    status, output = launch(None, *code("hs.init(device='cuda')"), env=hidden)
    assert status and re.search("NVIDIA driver is missing|no GPU is visible", output)
