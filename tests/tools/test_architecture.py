"""The rules that keep the package readable, and importable anywhere."""

import ast
import graphlib

from launching import ROOT, code, succeed

import hpcshard

LAYERS = [
    "runtime",
    "layout",
    "plan",
    "device",
    "engine",
    "tensor",
    "collectives",
    "compute",
    "program",
    "storage",
    "checkpoint",
    "cli",
    "paddle",
]
OWNERS = {"mpi4py": "runtime", "cupy": "device", "cupyx": "device", "h5py": "storage"}
OWNERS["_core"] = "runtime"


DIST_TENSOR = ROOT / "hpcshard" / "tensor" / "dist_tensor.py"
ARRAY_METHODS = DIST_TENSOR.with_name("array_methods.py")


def layer_of(path):
    return path.relative_to(ROOT / "hpcshard").parts[0].removesuffix(".py")


def is_for_types(node):
    return isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")


def imported_by(path, *, types=True):
    """Walk a module, but for the bodies of DistTensor's operators."""
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if types or not is_for_types(node)]
    if path in (DIST_TENSOR, ARRAY_METHODS):
        tree.body = [n for n in tree.body if not isinstance(n, ast.ClassDef | ast.FunctionDef)]
    return ast.walk(tree)


def imports(*, types=True):
    """Yield each import as (file, its layer, the layer or library imported)."""
    for path in (ROOT / "hpcshard").glob("*/**/*.py"):
        package = path.relative_to(ROOT).parts[:-1]
        for node in imported_by(path, types=types):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name.split(".") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else ()
                module = node.module.split(".") if node.module else []
                names = [[*base, *module, alias.name] for alias in node.names]
            for first, *rest in names:
                yield path, layer_of(path), rest[0] if first == "hpcshard" and rest else first


def test_every_folder_is_a_layer():
    folders = {path.parent.name for path in (ROOT / "hpcshard").glob("*/__init__.py")}
    assert folders == set(LAYERS) - {"paddle"}


def test_a_layer_imports_only_those_before_it_for_annotations_too():
    for path, layer, name in imports():
        assert name not in LAYERS or LAYERS.index(name) <= LAYERS.index(layer), (path, name)
        assert name not in hpcshard.__all__ or name in LAYERS or layer == "cli", (path, name)


def test_each_library_has_one_importer():
    for path, layer, name in imports(types=False):
        assert OWNERS.get(name, layer) == layer, path
        assert name != "pickle"


def test_importing_starts_neither_mpi_nor_cuda():
    text = "import hpcshard.cli; print([m for m in ('mpi4py', 'cupy', 'h5py') if m in sys.modules])"
    assert succeed(None, *code(text)) == "[]\n"


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.rst").read_text().split()
    for name in hpcshard.__all__:
        assert getattr(hpcshard, name).__doc__ and name in reference, name


def test_no_modules_import_each_other_in_a_circle():
    needs = {}
    for path in (ROOT / "hpcshard").glob("*/**/*.py"):
        needs[path] = set()
        for node in imported_by(path, types=False):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                modules = [base, *(base / alias.name for alias in node.names)]
                needs[path] |= {module.with_suffix(".py") for module in modules}
    graphlib.TopologicalSorter(needs).prepare()
    assert len(needs) > 100


def test_only_its_own_module_touches_a_tensors_private_fields():
    fields = set(hpcshard.DistTensor.__slots__)
    for path in set((ROOT / "hpcshard").rglob("*.py")) - {DIST_TENSOR}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                assert node.attr not in fields, f"{path}:{node.lineno}"
