"""Asking a load for the file's items: into a target that fits them, or as new values."""

import functools
from collections.abc import Mapping
from typing import Any

from ...device.host import HOST
from ...layout import pytorch
from ...layout.layout import resized
from ...plan.reshard_plan import ReshardPlan
from ...storage.contents import STRINGS, ArrayEntry, Entry, Keys
from ...storage.names import shown
from ...tensor.dist_tensor import DistTensor, home_of, is_known
from .choosing import Selector, shape_of
from .claims import Claims
from .loading import Loading
from .parts import part_of, tiling, written
from .renaming import PARTS
from .rules import Place
from .scales import Scales
from .targets import Target, target_of
from .tree import Tree

_FOR_PARTICLES = (
    "where the length may change, as of particles, give a tensor without rows, such as "
    "hpcshard.empty((0, 3), mesh, placements), which is then replaced"
)


class Wants:
    """What one rank asks for. It notes that in ``claims``.

    Args:
        indices: For each entry that is a part of a target, its index there.
    """

    def __init__(
        self,
        loading: Loading,
        tree: Tree,
        claims: Claims,
        select: Selector,
        indices: Mapping[Keys, Any],
        *,
        cast: bool,
    ) -> None:
        self._loading, self._tree, self._claims = loading, tree, claims
        self._select, self._indices, self._cast = select, indices, cast
        self.filled: list[Any] = []
        """This rank's arrays."""

    def fill(self, item: Any, entry: Entry) -> None:
        """Ask for a tensor or an array to be filled."""
        sources = self._tree.children[entry.keys] if entry.kind == PARTS else [entry]
        arrays = list(map(self._claim, sources))
        if (target := target_of(item, entry)) is None:
            return
        self.filled.append(target.array)
        by_torch = pytorch.is_dtensor(item)
        if entry.kind != PARTS:
            return self._want(arrays[0], target, by_torch, "the state")
        name = shown(entry.keys)
        parts = tiling(name, target.shape, {e.path: self._indices[e.keys] for e in arrays})
        for source, part in zip(arrays, parts, strict=True):
            if piece := part_of(name, target, part, self._loading.members.group.rank):
                self._want(source, piece, by_torch, f"the state's {name}{written(part)}")

    def fill_with_rows(self, item: Any, entry: Entry) -> bool:
        """If a tensor is empty where the file's is not, ask for a new one that lies alike."""
        if not (isinstance(item, DistTensor) and is_known(item) and isinstance(entry, ArrayEntry)):
            return False
        selection = self._select(entry)
        shape = shape_of(selection)
        if shape == item.shape or len(shape) != item.ndim:
            return False
        if any(0 < ours != theirs for ours, theirs in zip(item.shape, shape, strict=True)):
            return False
        place = Place(resized(item.layout, dict(enumerate(shape))), None)
        self._loading.new_tensor(entry._replace(dtype=item.dtype), selection, place, home_of(item))
        self.fill(self._loading.assemble([entry]), entry)
        return True

    def replace(self, item: Any, entries: list[Entry], owner: Any) -> None:
        """Ask for all that is to take an item's place, in the object ``owner`` or in none."""
        # A plan that the state has for its own mesh must not turn into one for the saved mesh.
        mesh = item.src.mesh if isinstance(item, ReshardPlan) else None
        for entry in entries:
            _check_needs_no_target(item, entry, owner)
            self._claims.taken.add(entry.path)
            entry = self._loading.decoded(entry)
            if isinstance(entry, ArrayEntry) and _is_for_torch(entry, owner):
                self._loading.new_torch_tensor(entry, self._select(entry), HOST)
            else:
                self._loading.new_plain(entry, self._select, mesh)

    def _claim(self, entry: Entry) -> ArrayEntry:
        if not isinstance(entry, ArrayEntry) or entry.kind in STRINGS:
            raise ValueError(
                f"{entry.path!r} is an array in the state, but a {entry.kind} in the file"
            )
        if entry.path in self._claims.taken:
            raise ValueError(f"two arrays of the state have the name {entry.path!r}; rename one")
        self._claims.taken.add(entry.path)
        return entry

    def _want(self, entry: ArrayEntry, target: Target, by_torch: bool, where: str) -> None:
        array, shape, dtype, layout = target
        selection = self._select(entry)
        packing = self._loading.packing(entry)
        found = packing.decoded if packing else entry.dtype
        castable = shape == shape_of(selection) and (dtype.kind == "c" or found.kind != "c")
        if not castable or (dtype != found and not self._cast):
            advice = "; cast=True converts it" if castable else ""
            if layout and not by_torch and shape[1:] == shape_of(selection)[1:] and not castable:
                advice = f"; {_FOR_PARTICLES}"
            if packing and castable:
                advice += f", and decode=False gives its stored {entry.dtype} numbers"
            raise ValueError(
                f"{entry.path!r} is {dtype} {shape} in {where}, but {found} "
                f"{shape_of(selection)} in the file{advice}"
            )
        if dtype != found and not packing:
            self._claims.scales |= dict.fromkeys(self._scales.of(entry, dtype), entry.path)
        wanted = entry._replace(dtype=dtype)
        self._loading.want(wanted, selection, array, layout, by_torch=by_torch)

    @functools.cached_property
    def _scales(self) -> Scales:
        contents = self._loading.reader.contents
        numbers = [e for e in contents.entries if e.kind in ("tensor", "array", "scalar", "float")]
        return Scales([*(entry.path for entry in numbers), *contents.unsupported])


def _is_for_torch(entry: ArrayEntry, owner: Any) -> bool:
    """torch's own objects need its tensors, even if the file does not say that they were."""
    if owner is None or entry.kind not in ("array", "tensor"):
        return False
    return (
        entry.by_torch
        or pytorch.is_instance(owner, "torch.nn", "Module")
        or pytorch.is_instance(owner, "torch.optim", "Optimizer")
    )


def _check_needs_no_target(item: Any, entry: Entry, owner: Any) -> None:
    """Refuse to make a tensor, as nothing says how the program wants it laid out."""
    is_tensor = entry.kind == PARTS
    if isinstance(entry, ArrayEntry) and owner is None:
        is_tensor = entry.kind == "tensor" and bool(entry.shape or entry.layout)
    elif isinstance(entry, ArrayEntry) and entry.layout:
        raise ValueError(
            f"{entry.path!r} is a distributed tensor in the file, but the state_dict() of the "
            f"{type(owner).__name__} has none there, whose layout it could take; make that tensor "
            "first, or save and load a torch optimizer as hpcshard.TorchState(model, optimizer)"
        )
    if is_tensor:
        raise ValueError(
            f"{entry.path!r} is a tensor in the file, so the state needs a tensor or an array "
            f"there, not {type(item).__name__}; {_FOR_PARTICLES}"
        )
