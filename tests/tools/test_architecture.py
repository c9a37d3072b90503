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
    "transport",
    "execute",
    "tensor",
    "collectives",
    "compute",
    "program",
    "storage",
    "checkpoint",
    "cli",
]
OWNERS = {"mpi4py": "runtime", "cupy": "device", "cupyx": "device", "h5py": "storage"}


DIST_TENSOR = ROOT / "hpcshard" / "tensor" / "dist_tensor.py"
ARRAY_METHODS = DIST_TENSOR.with_name("array_methods.py")


def layer_of(path):
    return path.relative_to(ROOT / "hpcshard").parts[0]


def imported_by(path):
    """Walk a module, but for its imports of types, and those of DistTensor's operators."""
    tree = ast.parse(path.read_text())
    tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
    return tree.body if path in (DIST_TENSOR, ARRAY_METHODS) else ast.walk(tree)


def imports():
    """Yield each import as (file, its layer, the layer or library imported)."""
    for path in (ROOT / "hpcshard").glob("*/**/*.py"):
        depth = len(path.relative_to(ROOT / "hpcshard").parts)
        for node in imported_by(path):
            if isinstance(node, ast.Import):
                yield from ((path, layer_of(path), a.name.split(".")[0]) for a in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not 0 < node.level < depth:
                yield path, layer_of(path), node.module.split(".")[0]


def test_a_layer_imports_only_those_before_it():
    for path, layer, name in imports():
        assert name not in LAYERS or LAYERS.index(name) < LAYERS.index(layer), path


def test_each_library_has_one_importer():
    for path, layer, name in imports():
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
        for node in imported_by(path):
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
