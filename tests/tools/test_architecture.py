"""The rules that keep the package readable, and importable anywhere."""

import ast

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


def imports():
    """Yield each import as (file, its layer, the layer or library imported). Types do not count."""
    for path in (ROOT / "hpcshard").glob("*/*.py"):
        tree = ast.parse(path.read_text())
        tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((path, path.parent.name, a.name.split(".")[0]) for a in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level != 1 and node.module:
                yield path, path.parent.name, node.module.split(".")[0]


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
