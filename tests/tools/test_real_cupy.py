"""The real CuPy has every name and argument that hpcshard uses, or that the stand-in offers.

hpcshard has no kernel source of its own, so there is nothing to compile.
"""

import ast
import functools
import inspect
import json
import re

import pytest
from launching import ROOT, STANDIN, code, launch, succeed

from hpcshard.layout.dtypes import UFUNCS

pytestmark = pytest.mark.cupy

OFFERED = """
    import inspect, json, types
    import cupy, cupyx

    def names(owner, path):
        for name, value in vars(owner).items():
            stranger = getattr(value, "__module__", "cupy").split(".")[0] not in ("cupy", "numpy")
            if (name[0] == "_" and not name.startswith("__")) or name == "CUDARuntimeError":
                continue
            if inspect.isfunction(value) and not stranger:
                own = [p for p in inspect.signature(value).parameters.values() if p.kind == 1]
                plain = name[0] == "_" and name != "__init__"
                yield f"{path}.{name}", [] if plain else [p.name for p in own if p.name != "self"]
            elif isinstance(value, property):
                yield f"{path}.{name}", []
            elif name in ("ndarray", "cuda", "runtime", "Stream", "Event", "Device"):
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
    used = {f"cupy.{name}": set() for name in UFUNCS.values()}
    for path in (ROOT / "hpcshard").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            target = node.func if isinstance(node, ast.Call) else node
            if isinstance(target, ast.Attribute):
                name = re.sub(r"^(\w+(\(\w*\))?\.)*xp\.", "cupy.", ast.unparse(target))
                if re.fullmatch(r"cupyx?(\.\w+)+", name):
                    used.setdefault(name, set()).update(
                        k.arg for k in getattr(node, "keywords", ()) if k.arg
                    )
    assert {"cupyx.empty_pinned", "cupy.from_dlpack", "cupy.matmul"} <= used.keys()
    for name, keywords in used.items():
        assert keywords - {"out"} <= parameters(resolve(name)), name


def test_installed_cupy_changes_nothing_on_a_machine_without_a_gpu():
    hidden = {"HPCSHARD_DEVICE": None, "CUDA_VISIBLE_DEVICES": ""}
    text = "print(hs.zeros(1, hs.ProcessMesh([0]), []).device, 'cupy' in sys.modules)"
    assert succeed(None, *code(text), env=hidden) == "cpu True\n"
    status, output = launch(None, *code("hs.init(device='cuda')"), env=hidden)
    assert status and re.search("NVIDIA driver is missing|no GPU is visible", output)
