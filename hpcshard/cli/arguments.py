"""Shapes, dtypes, meshes and sizes as people type them."""

import re

from ..layout.dtypes import DType, as_dtype
from ..layout.mesh import ProcessMesh, row_major_mesh
from ..layout.values import Shape, as_shape

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_SHORT_DTYPES = {"bf16": "bfloat16"} | {
    f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)
}
_LARGEST_COUNT = (1 << 63) - 1


def parse_shape(text: str) -> Shape:
    """Read a shape.

    >>> parse_shape("4096x1024"), parse_shape("(8, 2,)"), parse_shape("()")
    ((4096, 1024), (8, 2), ())
    """
    words = [
        word
        for word in re.split(r"[\s,x*\N{MULTIPLICATION SIGN}]+", text.lower().strip("()[] "))
        if word
    ]
    if not all(re.fullmatch(r"[1-9][\d_]{0,24}|0", word) for word in words):
        raise ValueError(f"cannot read the shape {text!r}; write it as 4096x1024 or 4096,1024")
    return as_shape(map(int, words))


def parse_dtype(text: str) -> DType:
    """Read a dtype by NumPy's or torch's name, or a float's short one.

    >>> print(parse_dtype("BF16"), parse_dtype("fp32"), parse_dtype("torch.int8"))
    bfloat16 float32 int8
    """
    name = text.strip().lower().removeprefix("torch.")
    return as_dtype(_SHORT_DTYPES.get(name, name))


def check_count(number: int | None, flag: str) -> None:
    """Refuse a number of ranks that NumPy could not count with."""
    if number is not None and abs(number) > _LARGEST_COUNT:
        raise ValueError(f"{flag} is a number of ranks, which cannot be {number}")


def parse_mesh(text: str, ranks: int | None = None) -> ProcessMesh:
    """Read a mesh; sizes of -1 take the rest of so many ranks, and ``@N`` starts at rank N.

    >>> print(parse_mesh("dp=2, mp=-1", 8), "|", parse_mesh("2x2@4"))
    (dp=2, mp=4) of ranks 0-7 | (d0=2, d1=2) of ranks 4-7
    """
    grid, _, first = (part.strip() for part in text.partition("@"))
    pair = r"([^\s,=:]+)\s*[=:]\s*(-?\d{1,9})"
    dims = [(name, int(size)) for name, size in re.findall(pair, grid)]
    if not dims and re.fullmatch(r"-?\d{1,9}(\s*[,xX\s]\s*-?\d{1,9})*", grid):
        dims = [(f"d{k}", int(size)) for k, size in enumerate(re.findall(r"-?\d+", grid))]
    elif re.sub(pair, "", grid).strip(", "):
        dims = []
    if not dims or not re.fullmatch(r"\d{0,9}", first):
        raise ValueError(f"cannot read the mesh {text!r}; write it as dp=2,mp=4 or 2x4")
    if ranks is None and any(size == -1 for _, size in dims):
        raise ValueError(f"the mesh {text!r} has a size of -1, which needs --ranks")
    mesh = row_major_mesh(dims, (ranks or 0) - int(first or 0))
    return ProcessMesh(mesh.mesh + int(first or 0), mesh.dim_names)


def parse_bytes(text: str) -> int:
    """Read a size; K, M and G are powers of 1024.

    >>> parse_bytes("64 MiB"), parse_bytes("1.5k")
    (67108864, 1536)
    """
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmg])i?)?b?", text.strip().lower())
    if found is None:
        raise ValueError(f"cannot read the size {text!r}; write it as 65536 or 64MiB")
    return int(float(found[1]) * _UNITS[found[2] or ""])
