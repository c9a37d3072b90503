"""Distributed NumPy and CuPy tensors for MPI jobs.

Importing hpcshard starts neither MPI nor CUDA.
"""

from .checkpoint.exporting.export import export
from .checkpoint.exporting.series import Series
from .checkpoint.loading.load import load, read_metadata
from .checkpoint.loading.load_into import load_into
from .checkpoint.manager import CheckpointManager
from .checkpoint.save import save
from .checkpoint.state import PerRank
from .checkpoint.torch_state import TorchState
from .collectives.arrays import (
    all_gather_into_tensor,
    all_gather_single,
    all_reduce,
    barrier,
    broadcast,
    reduce,
    reduce_scatter_single,
    reduce_scatter_tensor,
)
from .collectives.groups import get_local_rank, get_rank, get_world_size
from .collectives.lists import all_gather, all_to_all, gather, reduce_scatter, scatter
from .collectives.many import reshard_many
from .collectives.migration import migrate
from .collectives.point_to_point import recv, send
from .collectives.splits import all_to_all_single
from .compute.fft import plan_fft
from .compute.products import matmul
from .compute.random import random
from .compute.shard_op import shard_op
from .engine.tracing import trace
from .layout.dist_attr import DistAttr
from .layout.layout import Layout
from .layout.mesh import ProcessMesh, create_mesh, get_mesh, set_mesh
from .layout.placements import Partial, ReduceOp, Replicate, Shard
from .plan.reshard_plan import ReshardPlan, plan_reshard
from .program.program import Program
from .runtime.agreement import RankError
from .runtime.tasks import Task
from .startup import init
from .storage.files import CheckpointError
from .tensor.creation import (
    dtensor_from_fn,
    dtensor_from_local,
    empty,
    fromfunction,
    shard_tensor,
    zeros,
)
from .tensor.dist_tensor import DistTensor, from_torch
from .tensor.halo import exchange_halo, reduce_halo
from .tensor.reshard import reshard, unshard_dtensor

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "DistAttr",
    "DistTensor",
    "Layout",
    "Partial",
    "PerRank",
    "ProcessMesh",
    "Program",
    "RankError",
    "ReduceOp",
    "Replicate",
    "ReshardPlan",
    "Series",
    "Shard",
    "Task",
    "TorchState",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "create_mesh",
    "dtensor_from_fn",
    "dtensor_from_local",
    "empty",
    "exchange_halo",
    "export",
    "from_torch",
    "fromfunction",
    "gather",
    "get_local_rank",
    "get_mesh",
    "get_rank",
    "get_world_size",
    "init",
    "load",
    "load_into",
    "matmul",
    "migrate",
    "plan_fft",
    "plan_reshard",
    "random",
    "read_metadata",
    "recv",
    "reduce",
    "reduce_halo",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "reshard",
    "reshard_many",
    "save",
    "scatter",
    "send",
    "set_mesh",
    "shard_op",
    "shard_tensor",
    "trace",
    "unshard_dtensor",
    "zeros",
]
