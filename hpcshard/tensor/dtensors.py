"""The parts of a DistTensor from those of torch's DTensor, and back, on the same memory."""

import functools
import math
from typing import Any

from ..device.arrays import as_array, as_torch
from ..device.base import Array, Device
from ..device.host import HOST
from ..device.selection import device_named, device_of
from ..device.torch_memory import link
from ..layout import pytorch
from ..layout.chunks import from_specs
from ..layout.dtypes import DType, as_dtype
from ..layout.layout import Layout, check_dtype, layout_of, same_split, splitters_of
from ..layout.mesh import as_mesh
from ..layout.placements import Partial, Shard
from ..layout.pytorch import Spec
from ..runtime.job import current_job

_OPS = {"sum": "sum", "avg": "avg", "max": "max", "min": "min", "prod": "product"}


def parts_of(dtensor: Any) -> tuple[Array | None, Layout, DType, Device]:
    """Return what a DistTensor is made of."""
    if not pytorch.is_dtensor(dtensor):
        raise TypeError(
            f"from_torch takes a DTensor, not {type(dtensor).__name__}; lay a plain tensor on a "
            "mesh with shard_tensor or dtensor_from_local"
        )
    layout = layout_of(tuple(dtensor.shape), as_mesh(dtensor.device_mesh), dtensor.placements)
    check_dtype(layout, dtype := as_dtype(dtensor.dtype))
    rank = current_job().rank
    if (shape := layout.local_shape(rank)) is None:
        on_host = dtensor.device_mesh.device_type == HOST.name
        return None, layout, dtype, HOST if on_host else device_named(None)
    local, _ = as_array(pytorch.local_of(dtensor), "a DTensor's local tensor")
    if local.size == math.prod(shape) == 0:  # torch does not keep to an empty part's shape
        local = local.reshape(shape)
    if local.shape != shape:
        raise ValueError(
            f"rank {rank} should hold {shape} of a DTensor of shape {layout.shape} as "
            f"{list(dtensor.placements)}, but holds {local.shape}; for parts of other sizes than "
            "torch's, pass its to_local() to hpcshard.dtensor_from_local"
        )
    link(local, dtensor)  # which has a version and a graph of its own
    return local, layout, dtype, device_of(local)


def dtensor_of(local: Array | None, layout: Layout, dtype: DType, device_mesh: Any) -> Any:
    """Make a DTensor. Outside the mesh its local tensor is empty, as torch has it."""
    if not pytorch.is_device_mesh(device_mesh):
        raise TypeError(f"device_mesh must be a torch DeviceMesh or None, not {device_mesh!r}")
    if (mesh := as_mesh(device_mesh)) != layout.mesh:
        raise ValueError(
            f"the tensor is on {layout.mesh}, but device_mesh is {mesh}; reshard it there first"
        )
    specs, wanted = _specs_of(layout), device_mesh.device_type
    theirs = cut_by_torch(layout)
    if not all(same_split(layout, axis, theirs, axis) for axis in range(len(layout.shape))):
        raise ValueError(
            f"a DTensor is cut as torch.chunk cuts, but {layout} gives the ranks other parts; "
            "reshard to torch's own placements first, such as torch.distributed.tensor.Shard(0)"
        )
    if local is None:
        local = HOST.empty((0,), dtype)
    elif device_of(local).name != wanted:
        raise ValueError(
            f"the tensor is on {device_of(local).name}, but device_mesh is for {wanted}; "
            f"copy it there with x.to({wanted!r})"
        )
    return as_torch(
        local, dtype, lambda part: pytorch.dtensor_on(part, device_mesh, specs, layout.shape)
    )


@functools.lru_cache(maxsize=1024)
def cut_by_torch(layout: Layout) -> Layout:
    """Return the layout that splits the same axes in the same order, but as torch does."""
    theirs = from_specs(dict(enumerate(_specs_of(layout))), layout.mesh.shape, layout.shape)
    return Layout(layout.shape, layout.mesh, [theirs[dim] for dim in range(layout.mesh.ndim)])


def _specs_of(layout: Layout) -> list[Spec]:
    counts, placements = layout.mesh.shape, layout.placements
    splitters, specs = splitters_of(placements, len(layout.shape)), []
    for dim, placement in enumerate(placements):
        if isinstance(placement, Shard):
            dims = splitters[placement.dim]
            parts = math.prod(counts[outer] for outer in dims[: dims.index(dim)] if outer > dim)
            specs.append(Spec(placement.dim, parts * len(placement.sections or [0])))
        elif isinstance(placement, Partial):
            if placement.op not in _OPS:
                raise ValueError(f"torch has no {placement!r}; reshard to Replicate() first")
            specs.append(Spec(op=_OPS[placement.op]))
        else:
            specs.append(Spec())
    return specs
