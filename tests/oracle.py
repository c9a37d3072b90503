"""What each rank should hold, worked out with plain NumPy and without the code under test."""

import functools
import math

import ml_dtypes
import numpy as np

from hpcshard import Layout, Partial, ProcessMesh, Replicate, Shard

EXTENDED = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", *EXTENDED),
]
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "avg": np.add,
    "any": np.logical_or,
    "all": np.logical_and,
}


def is_narrow(dtype):
    return np.dtype(dtype) in (np.float16, ml_dtypes.bfloat16) or "float8" in str(np.dtype(dtype))


def ops_for(dtype):
    kind = "f" if is_narrow(dtype) else np.dtype(dtype).kind
    more = {"b": ["max", "min", "any", "all"], "c": ["avg"], "f": ["max", "min", "avg"]}
    return ["sum", "prod", *more.get(kind, ["max", "min"])]


def values(shape, dtype, seed=0):
    """Varied values; the floats are small integers, so that the order of a sum hardly matters."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    real, imaginary = rng.integers(-2, 3, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def numbered(shape, dtype="int64"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def combine(terms, op):
    """Reduce a list of arrays from first to last, narrow floats in float32."""
    dtype = terms[0].dtype
    wide = np.float32 if is_narrow(dtype) else dtype
    with np.errstate(all="ignore"):
        total = functools.reduce(UFUNCS[op], [term.astype(wide) for term in terms])
        return np.asarray(total / len(terms) if op == "avg" else total).astype(dtype)


def coordinate(mesh, rank):
    ids = mesh.process_ids
    return np.unravel_index(ids.index(rank), mesh.shape) if rank in ids else None


def indices(layout, rank):
    """The global indices that a rank holds along each axis, or None."""
    at = coordinate(layout.mesh, rank)
    if at is None:
        return None
    found = []
    for axis, length in enumerate(layout.shape):
        shards = [
            (dim if p.order is None else p.order, dim, p)
            for dim, p in enumerate(layout.placements)
            if isinstance(p, Shard) and p.dim == axis
        ]
        sections = next((p.sections for *_, p in shards if p.sections), [length])
        extra = min(max((p.extra or 0 for *_, p in shards), default=0), length)
        parts = np.split(np.arange(length - extra), np.cumsum(sections)[:-1])
        shards.sort(key=lambda shard: shard[:2])
        if shards and (block := shards[0][2].block):
            dims = [dim for _, dim, _ in shards]
            turns = list(np.ndindex(*(layout.mesh.shape[dim] for dim in dims)))
            turn = turns.index(tuple(at[dim] for dim in dims))
            found.append(np.flatnonzero(np.arange(length) // block % len(turns) == turn))
            continue
        outer = 0
        for depth, (_, dim, p) in enumerate(shards):
            if p.sizes is None:
                unit = math.lcm(*(inner.unit or 1 for *_, inner in shards[depth:]))
                parts = [in_units(part, unit, layout.mesh.shape[dim], at[dim]) for part in parts]
            else:
                rows = np.reshape(p.sizes, (-1, layout.mesh.shape[dim]))
                ends = np.cumsum(rows[outer % len(rows)])[:-1]
                parts = [np.split(part, ends)[at[dim]] for part in parts]
            outer = outer * layout.mesh.shape[dim] + at[dim]
        if all(at[dim] == layout.mesh.shape[dim] - 1 for _, dim, _ in shards):
            parts.append(np.arange(length - extra, length))
        found.append(np.concatenate(parts))
    return found


def in_units(index, unit, count, which):
    """One of ``count`` balanced parts of an index, where each ``unit`` entries stay together."""
    units = np.arange(len(index)) // unit
    return index[np.isin(units, np.array_split(np.unique(units), count)[which])]


def part(array, layout, rank):
    """A rank's part of a global array, or None."""
    found = indices(layout, rank)
    return None if found is None else np.array(array[np.ix_(*found)], order="C")


def partial_dims(layout):
    return [dim for dim, p in enumerate(layout.placements) if isinstance(p, Partial)]


class Scenario:
    """The inputs of a reshard, and what must come of them."""

    def __init__(self, src, dst, dtype, seed=0):
        self.src, self.dst, self.dtype, self.seed = src, dst, np.dtype(dtype), seed
        self.kept = [
            dim
            for dim in set(partial_dims(src)) & set(partial_dims(dst))
            if (src.placements[dim], src.mesh.shape[dim])
            == (dst.placements[dim], dst.mesh.shape[dim])
        ]
        self.term = functools.cache(self._term)

    def _term(self, which):
        return values(self.src.shape, self.dtype, [self.seed, *which])

    def before(self, rank):
        at = coordinate(self.src.mesh, rank)
        if at is None:
            return None
        return part(self.term(tuple(at[dim] for dim in partial_dims(self.src))), self.src, rank)

    def after(self, rank):
        at = coordinate(self.dst.mesh, rank)
        if at is None:
            return None
        dims = partial_dims(self.src)
        terms = [
            self.term(which)
            for which in np.ndindex(*(self.src.mesh.shape[dim] for dim in dims))
            if all(which[dims.index(dim)] == at[dim] for dim in self.kept)
        ]
        whole = combine(terms, self.src.placements[dims[0]].op) if len(terms) > 1 else terms[0]
        for dim in set(partial_dims(self.dst)) - set(self.kept):
            op = self.dst.placements[dim].op
            if at[dim] and op in ("sum", "prod"):
                whole = np.full(whole.shape, op == "prod", self.dtype)
        return part(whole, self.dst, rank)


def assert_same(actual, expected):
    """Equal in shape, dtype and value, with NaN equal to NaN."""
    if expected is None:
        assert actual is None
        return
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if is_narrow(expected.dtype):
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)


def random_mesh(rng, ranks, most_dims=3):
    shape = []
    for _ in range(rng.randint(1, most_dims)):
        shape.append(rng.randint(1, ranks // np.prod(shape, dtype=int)))
    rng.shuffle(shape)
    size = int(np.prod(shape))
    ids = rng.sample(range(ranks), size) if rng.random() < 0.5 else range(size)
    return ProcessMesh(np.reshape(ids, shape))


def random_layout(rng, shape, mesh, op=None):
    """Any layout, with any of Shard's options, and Partial if ``op`` is given."""
    kinds = ["R", *["S"] * (3 * bool(shape)), *["P"] * (2 * bool(op))]
    placements = [
        {"R": Replicate, "P": lambda: Partial(op), "S": lambda: Shard(rng.randrange(len(shape)))}[
            rng.choice(kinds)
        ]()
        for _ in range(mesh.ndim)
    ]
    for axis, length in enumerate(shape):
        dims = [dim for dim, p in enumerate(placements) if p == Shard(axis)]
        rng.shuffle(dims)
        twist = rng.choice(["none", "none", "order", "sizes", "sections", "unit", "extra"])
        for order, dim in enumerate(dims if twist != "none" else []):
            count = mesh.shape[dim] if twist == "sizes" else rng.randint(1, 3)
            cuts = np.diff([0, *sorted(rng.randint(0, length) for _ in range(count - 1)), length])
            extra = {twist: cuts} if twist in ("sizes", "sections") and order == 0 else {}
            if twist == "unit" or (twist == "sections" and rng.random() < 0.3):
                extra["unit"] = rng.randint(1, 4)
            if twist == "extra":
                extra["extra"] = count if order == 0 else None
            placements[dim] = Shard(axis, order=order, **extra)
    return Layout(shape, mesh, placements)


def in_blocks(rng, layout):
    """The same layout, but with most of its split axes block-cyclic."""
    placements = layout.placements
    for axis, length in enumerate(layout.shape):
        block = rng.choice([None, 1, 2, 3, 4, rng.randint(1, length + 1)])
        for dim, p in enumerate(placements):
            if block and isinstance(p, Shard) and p.dim == axis:
                placements[dim] = Shard(axis, block=block, order=p.order)
    return Layout(layout.shape, layout.mesh, placements)


def random_cyclic_case(rng, ranks, extents=(0, 1, 5, 9, 16, 23), partial=True):
    """As ``random_case``, with block-cyclic axes before, after or both."""
    src, dst, dtype = random_case(rng, ranks, extents, partial)
    before, after = rng.choice([(True, True), (True, True), (True, False), (False, True)])
    src, dst = in_blocks(rng, src) if before else src, in_blocks(rng, dst) if after else dst
    if rng.random() < 0.15:  # the blocks stay, and only the other placements change
        kept = [p if isinstance(p, Shard) else Replicate() for p in src.placements]
        dst = Layout(src.shape, rng.choice([src.mesh, src.mesh[::-1]]), kept)
    return src, dst, dtype


def random_case(rng, ranks, extents=(0, 1, 2, 3, 5, 7, 8, 9), partial=True):
    """A random pair of layouts on random meshes, and a dtype."""
    shape = tuple(rng.choice(extents) for _ in range(rng.randint(0, 3)))
    dtype = rng.choice(DTYPES)
    first = random_mesh(rng, ranks)
    second = first if rng.random() < 0.4 else random_mesh(rng, ranks)
    ops = [rng.choice(ops_for(dtype)) if partial and rng.random() < 0.6 else None for _ in "ab"]
    if ops[1] and rng.random() < 0.6:
        ops[1] = ops[0]
    src, dst = (random_layout(rng, shape, *pair) for pair in zip((first, second), ops, strict=True))
    return src, dst, dtype
