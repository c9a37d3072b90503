"""All that hpcshard knows of torch: its objects as plain values, and the way back.

Whoever passes one of torch's objects has imported torch, so recognising them imports nothing.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..runtime.job import current_job
from .values import Shape

_DISTRIBUTED = "torch.distributed"
_DTENSORS = "torch.distributed.tensor"
_PLACEMENTS = "torch.distributed.tensor.placement_types"


class Spec(NamedTuple):
    """One of torch's placements: a split if it has an ``axis``, a reduction if it has an ``op``."""

    axis: int | None = None
    stride: int = 1
    """The number of sections in which a strided split takes its parts."""
    op: str | None = None


def require() -> Any:
    """Import torch, for a result that is asked for in its types."""
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise ImportError(f"torch tensors need torch, which does not import: {error}") from error


def is_tensor(thing: object) -> bool:
    """Tell whether something is a torch tensor of any class."""
    return is_instance(thing, "torch", "Tensor")


def is_subclassed(tensor: Any) -> bool:
    """Tell whether a tensor's class may give its numbers a meaning.

    That of a Parameter does not, unless it changes torch's functions or packs values in integers.
    """
    torch, kind = sys.modules["torch"], type(tensor)
    if kind in (torch.Tensor, torch.nn.Parameter):
        return False
    is_parameter = kind.__torch_function__ is torch.nn.Parameter.__torch_function__
    return not (
        is_parameter and issubclass(kind, torch.nn.Parameter) and tensor.is_floating_point()
    )


def is_dtensor(thing: object) -> bool:
    """Tell whether something is a DTensor."""
    return is_instance(thing, _DTENSORS, "DTensor")


def is_device_mesh(thing: object) -> bool:
    """Tell whether something is a DeviceMesh."""
    return is_instance(thing, _DISTRIBUTED, "DeviceMesh")


def is_process_group(thing: object) -> bool:
    """Tell whether something is a ProcessGroup."""
    return is_instance(thing, _DISTRIBUTED, "ProcessGroup")


def is_placement(thing: object) -> bool:
    """Tell whether something is one of torch's placements."""
    return is_instance(thing, _PLACEMENTS, "Placement")


def dtype_name(thing: object) -> str | None:
    """Return the name of a torch dtype, which is NumPy's too; None for anything else."""
    return str(thing).removeprefix("torch.") if is_instance(thing, "torch", "dtype") else None


def op_name(thing: Any) -> str | None:
    """Return the name of a ReduceOp of torch's; None for anything else."""
    if is_instance(thing, _DISTRIBUTED, "ReduceOp"):  # which counts its members as instances
        return str(getattr(thing, "op", thing).name)
    return None


def check_ranks() -> None:
    """Refuse a torch.distributed that numbers this process otherwise than the job does."""
    distributed, job = sys.modules[_DISTRIBUTED], current_job()
    rank, size = distributed.get_rank(), distributed.get_world_size()
    if rank != job.rank or size > job.size:
        raise ValueError(
            f"torch's ranks must be the job's ranks, but rank {job.rank} of {job.size} in the job "
            f"is rank {rank} of {size} in torch.distributed; call init_process_group with "
            "rank=hpcshard.get_rank() and world_size=hpcshard.get_world_size()"
        )


def grid_of(thing: Any) -> tuple[list[Any], tuple[str, ...] | None]:
    """Return the ranks and the dimension names of a DeviceMesh, or of a DTensor's."""
    device_mesh = thing.device_mesh if is_dtensor(thing) else thing
    return device_mesh.mesh.tolist(), device_mesh.mesh_dim_names


def ranks_of(group: Any) -> list[int]:
    """List the ranks of a ProcessGroup, in its order."""
    check_ranks()
    return list(sys.modules[_DISTRIBUTED].get_process_group_ranks(group))


def spec_of(placement: Any) -> Spec:
    """Describe one of torch's placements."""
    types, kind = sys.modules[_PLACEMENTS], type(placement)
    if kind is types.Replicate:
        return Spec()
    if kind is types.Shard:
        return Spec(placement.dim)
    if kind is types._StridedShard:
        return Spec(placement.dim, placement.split_factor)
    if kind is types.Partial:  # its subclasses are masked, or reduce as a norm does
        return Spec(op=placement.reduce_op)
    raise TypeError(
        f"hpcshard knows torch's Shard, Replicate and Partial, but not {placement!r}; "
        "redistribute the DTensor to those first"
    )


def local_of(dtensor: Any) -> Any:
    """Return this rank's part of a DTensor, once torch's own collectives have filled it."""
    with sys.modules["torch"].no_grad():
        local = dtensor.to_local()
    pending = is_instance(
        local, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"
    )
    return local.wait() if pending else local


def check_tensor(tensor: Any, what: str) -> None:
    """Refuse a tensor whose memory is not its value, though DLPack may export it."""
    torch, kind = sys.modules["torch"], type(tensor)
    if is_dtensor(tensor):
        raise TypeError(
            f"{what} must be a plain array, but is a torch DTensor; pass its to_local() for this "
            "rank's part, or move all of it with hpcshard.reshard"
        )
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{what} is a {kind.__name__}, whose values torch works out on demand; "
            "pass a plain torch.Tensor that holds them"
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(
            f"{what} is a sparse, nested or quantized torch tensor; "
            "make a plain one with to_dense(), unbind() or dequantize()"
        )
    if torch.nn.parameter.is_lazy(tensor) or not _has_memory(tensor):
        raise TypeError(
            f"{what} is a torch tensor without memory for its values, as meta, lazy and freed "
            "ones are; materialize it first"
        )
    if tensor.is_neg():  # DLPack would drop the sign
        raise TypeError(f"{what} is a negated view; call resolve_neg() first")
    if tensor.is_conj():
        raise TypeError(f"{what} is a conjugated view; call resolve_conj() first")
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError(f"{what} is a dual tensor, whose tangent would not follow; unpack it first")


def exportable(tensor: Any, dtype: str) -> Any:
    """See a tensor's memory as a dtype of its width, without the gradients that DLPack refuses."""
    return tensor.detach().view(dtype_named(dtype))


def dtype_named(name: str) -> Any:
    """Return torch's dtype of a name."""
    if (dtype := getattr(require(), name, None)) is None:
        raise TypeError(f"torch has no dtype {name}; convert with astype first")
    return dtype


def tensor_on(array: Any, dtype: str) -> Any:
    """See a NumPy or CuPy array as a tensor of a dtype of its width."""
    torch = require()
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)
    return tensor.view(dtype_named(dtype))


def dtensor_on(local: Any, device_mesh: Any, specs: Sequence[Spec], shape: Shape) -> Any:
    """Make a DTensor of this rank's part. No communication."""
    dtensor = importlib.import_module(_DTENSORS).DTensor
    whole = require().empty(shape, device="meta")
    placements = [_placement(spec) for spec in specs]
    return dtensor.from_local(
        local, device_mesh, placements, shape=whole.shape, stride=whole.stride()
    )


def version_of(tensor: Any) -> Any:
    """Return a tensor that shares the version counter of another, but holds none of its memory."""
    alias = tensor.detach()
    if is_dtensor(alias):
        alias._local_tensor = version_of(alias._local_tensor)
    else:
        alias.data = alias.new_empty(0)
    return alias


def mark_written(tensor: Any, call: str) -> None:
    """Do the bookkeeping of an in-place operation that has no derivative.

    Its new version stops a backward pass that needs the old values. A leaf stays a leaf, as in
    ``load_state_dict``. A computed tensor gets a node in its graph that raises.
    """
    torch, base = sys.modules["torch"], tensor if tensor._base is None else tensor._base
    if tensor.output_nr:  # torch cannot give a new node to the later views from unbind or split
        tensor = base
    if not (torch.is_grad_enabled() and tensor.requires_grad) or (
        base.requires_grad and base.is_leaf
    ):
        torch.autograd.graph.increment_version(tensor)
    elif tensor is base:
        _overwritten().apply(tensor, call)
    else:
        _mark_view(tensor, call)


def _mark_view(view: Any, call: str) -> None:
    """torch refuses writes to some views, such as a DTensor's full_tensor() and to_local().

    It fears wrong gradients. But none passes the new node, and a loss must stay usable for logging.
    """
    torch = sys.modules["torch"]
    autograd = torch._C._autograd
    origin = autograd._get_creation_meta(view)
    autograd._set_creation_meta(view, autograd.CreationMeta.DEFAULT)
    if view._base.requires_grad:
        _overwritten().apply(view, call)
        return
    torch.autograd.graph.increment_version(view)
    if view.grad_fn is not None:  # the base has no graph to put a node in, so a hook has to do
        view.grad_fn.register_prehook(lambda _: _refuse_backward(call))
    autograd._set_creation_meta(view, origin)  # else a later write would silently drop the hook


def _refuse_backward(call: str) -> None:
    raise RuntimeError(
        f"backward has reached a tensor that hpcshard's {call} has written, which has no "
        "derivative; make that call after backward, on x.detach().clone(), or in a "
        "torch.autograd.Function with a backward of your own"
    )


def cuda_stream(index: int) -> int | None:
    """Return the handle of torch's current stream on a GPU; None unless torch uses CUDA."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return None
    return int(cuda.current_stream(index).cuda_stream)


def is_instance(thing: object, module: str, name: str) -> bool:
    """Tell whether something is of one of torch's classes. Whoever has one has imported it."""
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


@functools.cache
def _overwritten() -> Any:
    class OverwrittenByHpcshard(require().autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, tensor: Any, call: str) -> Any:
            context.mark_dirty(tensor)
            context.call = call
            return tensor

        @staticmethod
        def backward(context: Any, gradient: Any) -> None:
            _refuse_backward(context.call)

    return OverwrittenByHpcshard


def _placement(spec: Spec) -> Any:
    types = sys.modules[_PLACEMENTS]
    if spec.axis is None:
        return types.Replicate() if spec.op is None else types.Partial(spec.op)
    if spec.stride == 1:
        return types.Shard(spec.axis)
    return types._StridedShard(spec.axis, split_factor=spec.stride)


def _has_memory(tensor: Any) -> bool:
    if not tensor.numel():
        return not tensor.is_meta
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((extent - 1) * stride for extent, stride in steps)
    try:
        storage = tensor.untyped_storage()
        return bool(storage.data_ptr() and storage.nbytes() > last * tensor.element_size())
    except RuntimeError:  # as inside vmap
        return False
