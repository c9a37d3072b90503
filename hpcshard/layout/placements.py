"""Placements: what one mesh dimension does with a tensor."""

import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from . import pytorch
from .dtypes import UFUNCS
from .values import as_extents, as_int


class ReduceOp(enum.StrEnum):
    """The reductions by name. Plain strings such as ``"sum"`` work as well. Not collective.

    >>> hs.Partial(hs.ReduceOp.MAX) == hs.Partial("max")
    True
    """

    SUM = "sum"
    PROD = "prod"
    PRODUCT = "prod"
    MAX = "max"
    MIN = "min"
    AVG = "avg"
    ANY = "any"
    ALL = "all"


def as_op(op: object) -> str:
    """Return the plain name of a reduction."""
    op = op if isinstance(op, str) else pytorch.op_name(op) or op
    name = op.strip().lower() if isinstance(op, str) else ""
    name = {"product": "prod", "mean": "avg"}.get(name, name)
    if name not in UFUNCS:
        kind = ValueError if isinstance(op, str) else TypeError
        raise kind(f"op must be one of {', '.join(UFUNCS)}, not {op!r}")
    return name


class _Kind:
    """The questions that Paddle and torch ask of any placement."""

    def is_shard(self, dim: int | None = None) -> bool:
        """Tell whether this is a `Shard`; with ``dim``, one of that axis."""
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicated(self) -> bool:
        """Tell whether this is `Replicate`."""
        return isinstance(self, Replicate)

    def is_partial(self) -> bool:
        """Tell whether this is `Partial`."""
        return isinstance(self, Partial)


@dataclass(frozen=True, init=False, repr=False)
class Shard(_Kind):
    """Split tensor axis ``dim`` over a mesh dimension, as `numpy.array_split` does.

    Placements are plain values; making one is not collective.

    Args:
        dim: The tensor axis; negative counts from the end.
        sizes: The extent of each part, instead of a balanced split. In a nested split, give the
            extents within one outer part, or within all outer parts in a row.
        sections: Lengths of sections of the axis. Each is split on its own, and a rank holds its
            part of every section, joined: the way to split fused QKV weights.
        unit: Cut only at multiples of this length, counted from the start of the axis or of each
            section, and balance the number of units: the way to keep attention heads whole.
        block: Deal blocks of this length to the ranks in turn, from coordinate 0 on, as ScaLAPACK
            does. The last block may be short.
        extra: Split the axis as if it were so much shorter, and give the rest to the last rank.
            With 1, the n + 1 faces of a staggered grid line up with its n cells on any rank count.
        order: Where several mesh dimensions split one axis, the lowest is outermost. The default
            is the position of the mesh dimension.

    >>> faces = hs.Layout(7, hs.ProcessMesh([0, 1]), [hs.Shard(0, extra=1)])
    >>> [faces.local_shape(rank) for rank in (0, 1)]
    [(3,), (4,)]
    """

    dim: int
    sizes: tuple[int, ...] | None
    sections: tuple[int, ...] | None
    unit: int | None
    block: int | None
    extra: int | None
    order: int | None

    def __init__(
        self,
        dim: int,
        *,
        sizes: Iterable[int] | None = None,
        sections: Iterable[int] | None = None,
        unit: int | None = None,
        block: int | None = None,
        extra: int | None = None,
        order: int | None = None,
    ) -> None:
        if sizes is not None and sections is not None:
            raise ValueError("Shard takes sizes or sections, not both")
        if sizes is not None and unit is not None:
            raise ValueError("Shard takes sizes or unit, not both")
        if block is not None and any(other is not None for other in (sizes, sections, unit)):
            raise ValueError("Shard's block says all about a split: drop sizes, sections and unit")
        extra = None if extra is None else as_int(extra, "Shard's extra", least=0) or None
        if extra and any(other is not None for other in (sizes, sections, block)):
            raise ValueError("Shard takes extra, or one of sizes, sections and block, not both")
        vars(self).update(
            dim=as_int(dim, "Shard's dim"),
            sizes=None if sizes is None else as_extents(sizes, "sizes"),
            sections=None if sections is None else as_extents(sections, "sections"),
            unit=None if unit is None else as_int(unit, "Shard's unit", least=1),
            block=None if block is None else as_int(block, "Shard's block", least=1),
            extra=extra,
            order=None if order is None else as_int(order, "Shard's order"),
        )

    def __repr__(self) -> str:
        options = [f", {k}={v}" for k, v in vars(self).items() if k != "dim" and v is not None]
        return f"Shard({self.dim}{''.join(options)})"

    def __str__(self) -> str:
        return "S" + repr(self).removeprefix("Shard")

    def get_dim(self) -> int:
        """Return ``dim``, as Paddle spells it."""
        return self.dim


@dataclass(frozen=True)
class Replicate(_Kind):
    """Give every rank along a mesh dimension the same values. Making one is not collective.

    >>> layout = hs.Layout((5, 4), hs.ProcessMesh([0, 1]), [hs.Replicate()])
    >>> [layout.local_shape(rank) for rank in (0, 1)]
    [(5, 4), (5, 4)]
    """

    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True, init=False, repr=False)
class Partial(_Kind):
    """Hold one term on each rank along a mesh dimension; the value is their reduction by ``op``.

    ``op`` is "sum", "prod", "max", "min", "avg", "any" or "all". Paddle calls it ``reduce_type``.
    Making one is not collective.

    >>> mesh = hs.create_mesh({"x": -1})
    >>> terms = hs.dtensor_from_local(np.ones(2), mesh, [hs.Partial()], shape=2)
    >>> (terms.numpy() == mesh.size).all().item()
    True
    """

    op: str

    def __init__(self, op: str = "sum", *, reduce_type: str | None = None) -> None:
        vars(self).update(op=as_op(op if reduce_type is None else reduce_type))

    def reduce_type(self) -> str:
        """Return ``op``, as Paddle spells it."""
        return self.op

    def __repr__(self) -> str:
        return f"Partial({self.op!r})"

    def __str__(self) -> str:
        return f"P({self.op})"


Placement = Shard | Replicate | Partial

_PLACEMENT = re.compile(
    r"""(?: (?P<replicate> r(?:eplicated?)? (?:\(\))? )
          | p(?:artial)? (?: \( (?:op=)? ['"]? (?P<op>[a-z]*) ['"]? \) )?
          | s(?:hard)? (?: (?P<bare>-?\d+)
                         | \( (?:dim=)? (?P<dim>-?\d+)
                           (?P<options> (?: ,[a-z]+= (?: -?\d+ | [(\[] [\d,]* [)\]] ) )* ) \) )
        ) (?:,|$)""",
    re.VERBOSE | re.ASCII,
)
_OPTION = re.compile(r",([a-z]+)=(-?\d+|[(\[][\d,]*[)\]])")


def on_axis(shard: Shard, axis: int) -> Shard:
    """Return the same split of another axis."""
    return replace(shard, dim=axis)


def resolved(placements: Iterable[Placement]) -> list[Placement]:
    """Replace each Partial with Replicate."""
    return [Replicate() if isinstance(p, Partial) else p for p in placements]


def format_placements(placements: Iterable[Placement]) -> str:
    """Write placements in the short form that `parse_placements` reads."""
    return f"[{', '.join(map(str, placements))}]"


def parse_placements(text: str) -> list[Placement]:
    """Read placements as people type them.

    >>> parse_placements("S1, r, Shard(0, sections=(4, 2)), P(max)")
    [Shard(1), Replicate(), Shard(0, sections=(4, 2)), Partial('max')]
    """
    # A space between two placements stands for a comma; other spaces mean nothing.
    rest = re.sub(r"(?<=[\w)])\s+(?=[a-z])", ",", text.strip().lower())
    rest = "".join(rest.split())
    if rest[:1] + rest[-1:] in ("[]", "()"):
        rest = rest[1:-1]
    placements: list[Placement] = []
    while rest:
        found = _PLACEMENT.match(rest)
        if found is None:
            raise ValueError(
                f"cannot read the placements {text!r} from {rest!r} on; write one for each mesh "
                "dimension, such as R, S1, S(0, sections=(4, 2)) or P(sum)"
            )
        placements.append(_placement(found))
        rest = rest[found.end() :]
    return placements


def _placement(found: re.Match[str]) -> Placement:
    if found["replicate"]:
        return Replicate()
    dim = found["bare"] or found["dim"]
    if dim is None:
        return Partial(found["op"] or "sum")
    options: dict[str, Any] = {}
    for name, value in _OPTION.findall(found["options"] or ""):
        numbers = [int(number) for number in re.findall(r"-?\d+", value)]
        if name in ("sizes", "sections"):
            options[name] = numbers
        elif name not in ("unit", "block", "extra", "order"):
            raise ValueError(
                f"Shard takes sizes, sections, unit, block, extra and order, not {name}"
            )
        elif len(numbers) != 1:
            raise ValueError(f"Shard's {name} is one number, not {value}")
        else:
            options[name] = numbers[0]
    return Shard(int(dim), **options)
