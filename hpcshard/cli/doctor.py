"""``doctor``: whether this environment can run hpcshard, and what to do if not."""

from __future__ import annotations

import argparse
import os
import secrets
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import hpcshard as hs

from ..device.arrays import on_host
from ..device.selection import can_tell_awareness, current_devices
from ..engine.settings import current_settings
from ..plan.description import format_bytes
from ..runtime.compiled import CORE
from ..runtime.job import Job, current_job
from ..runtime.process import environment
from ..runtime.process.library import library_name
from ..storage.disk import lustre
from ..storage.files import as_path
from ..storage.hdf5.foreign import has_parallel_hdf5, hdf5_version
from .output import counted, say, say_json


class Finding(NamedTuple):
    """The state of one thing: "ok", "note" (it works, but could be better) or "problem"."""

    status: str
    text: str
    remedy: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument(
        "--directory", default=".", metavar="DIR", help="where the files will go; default: here"
    )


def doctor(args: argparse.Namespace) -> int:
    """Check MPI, the launcher, GPUs, HDF5 and the disk; in a job, try an exchange and a write."""
    findings = {"MPI": _guarded(_mpi, "")}
    if (job := Job.current) is not None:
        findings["engine"] = Finding("ok" if CORE.module else "note", f"core: {CORE}")
        findings |= {"launcher": _launcher(), "GPU": _gpu(), "CUDA-aware MPI": _awareness()}
        findings["HDF5"] = _guarded(_hdf5, "reinstall h5py against the MPI that mpi4py uses")
        remedy = "pass a --directory that all nodes share and may write to"
        findings["file system"] = _guarded(lambda: _file_system(args.directory), remedy)
        if environment.launcher() or job.size > 1:
            findings["exchange"] = _guarded(
                _exchange, "try HPCSHARD_CUDA_AWARE=0 or HPCSHARD_DEVICE=cpu"
            )
            if current_devices().any_gpu:
                findings["CUDA IPC"] = _guarded(_ipc, "try HPCSHARD_SHARED_MEMORY=0")
            findings["write"] = _guarded(lambda: _write(args.directory), remedy)
    if job is None or job.rank == 0:
        if args.json:
            say_json({name: finding._asdict() for name, finding in findings.items()})
        for name, (status, text, remedy) in {} if args.json else findings.items():
            say(f"{status:8}{name:16}{text}")
            if remedy:
                say(f"{'':24}-> {remedy}")
    return int(any(finding.status == "problem" for finding in findings.values()))


def _guarded(check: Callable[[], Finding], remedy: str) -> Finding:
    try:
        return check()
    except Exception as error:
        return Finding("problem", str(error), remedy)


def _mpi() -> Finding:
    job = current_job()
    nodes = 1 if job.nodes is None else len(np.unique(job.nodes))
    text = f"{library_name()}, {counted(job.size, 'rank')} on {counted(nodes, 'node')}"
    if job.threads:
        return Finding("ok", text)
    return Finding(
        "note",
        f"{text}; without MPI_THREAD_MULTIPLE",
        "async saves will block; unset MPI4PY_RC_THREAD_LEVEL",
    )


def _launcher() -> Finding:
    if found := environment.launcher():
        return Finding("ok", f"{found[0]} ({found[1]}={found[2]})")
    command = next(filter(shutil.which, ("mpiexec", "srun")), None)
    if command is None:
        return Finding(
            "note",
            "no mpiexec or srun on PATH",
            "load your MPI module, or activate the environment that has mpich",
        )
    return Finding("note", "none in use", f"to test it, run: {command} -n 2 hpcshard doctor")


def _gpu() -> Finding:
    devices = current_devices()
    if devices.gpu is None:
        return Finding("note", "none, so tensors are NumPy arrays", devices.missing)
    cupy = devices.gpu.xp
    count = cupy.cuda.runtime.getDeviceCount()
    return Finding("ok", f"rank 0 uses GPU {devices.gpu.index} of the {count} that it sees")


def _awareness() -> Finding:
    devices = current_devices()
    if devices.gpu is None:
        return Finding("ok", "not needed without a GPU")
    if devices.aware:
        return Finding("ok", "GPU buffers go straight to MPI")
    remedy = (
        "load an MPI built with CUDA; "
        "on Cray set MPICH_GPU_SUPPORT_ENABLED=1, on MVAPICH MVP_ENABLE_GPU=1"
    )
    if not can_tell_awareness(*current_job().mpi.get_vendor()):
        remedy = "this Open MPI cannot say whether it is; if so, set HPCSHARD_CUDA_AWARE=1"
    return Finding("note", "no, so GPU buffers reach MPI through pinned host memory", remedy)


def _hdf5() -> Finding:
    text = hdf5_version()
    if has_parallel_hdf5():
        return Finding("ok", f"{text}, parallel")
    remedy = (
        "only driver='mpio' needs more: build h5py with HDF5_MPI=ON, as 'make parallel-h5py' does"
    )
    return Finding("note", f"{text}, not parallel", remedy)


def _file_system(directory: str) -> Finding:
    folder = os.path.abspath(as_path(directory))
    free = format_bytes(shutil.disk_usage(folder).free)
    text = f"{lustre.file_system(folder) or 'of unknown type'} at {folder}, {free} free"
    return Finding("ok", f"{text}; {striping_in_words(lustre.default_striping(folder))}")


def striping_in_words(striping: lustre.Striping | None) -> str:
    """Say how a directory's new files are striped, and what a save makes of that."""
    if striping is None:
        return "no Lustre striping"
    if not striping.is_plain:
        return "a progressive or other special layout, which saves keep"
    count = {0: "the default number of", lustre.ALL_TARGETS: "all"}.get(striping.targets)
    text = f"{count} targets" if count else counted(striping.targets, "target")
    size = format_bytes(striping.size) if striping.size else "the default size"
    text = f"stripes of {size} on {text}"
    if striping.pool:
        text += f" of the pool {os.fsdecode(striping.pool)!r}"
    if not striping.is_single:
        return f"{text}, which saves keep"
    return f"{text}; a large save takes a target for each {format_bytes(lustre.BYTES_PER_TARGET)}"


def _numbered() -> tuple[hs.ProcessMesh, hs.DistTensor]:
    mesh = hs.create_mesh({"all": -1})
    return mesh, hs.fromfunction(lambda i, j: 1024 * i + j, mesh, [hs.Shard(0)], (1024, 1024))


def _check_columns(x: hs.DistTensor) -> None:
    right = np.array(
        np.array_equal(on_host(x.local, x.dtype), np.arange(1 << 20).reshape(x.shape)[x.box])
    )
    hs.all_reduce(right, "all")
    if not right:
        raise RuntimeError("wrong values arrived")


def _exchange() -> Finding:
    mesh, x = _numbered()
    with hs.trace() as calls:
        columns = hs.reshard(x, mesh, [hs.Shard(1)])
    _check_columns(columns)
    return Finding("ok", f"8 MiB resharded on {x.device}; transport: {calls[0].transport}")


def _ipc() -> Finding:
    buffers = current_settings().ipc_buffers
    if buffers is None:
        return Finding("note", "turned off by HPCSHARD_SHARED_MEMORY or HPCSHARD_TRANSPORT")
    hs.exchange_halo(_numbered()[1], 1)  # across nodes, the reshard was a collective
    if buffers.failure:
        remedy = "let each rank see all GPUs of its node; with srun, --gpus-per-node does that"
        return Finding("note", f"no, so GPU arrays go as messages: {buffers.failure}", remedy)
    if not buffers.in_use:
        return Finding("ok", "not needed: rank 0 has no neighbour, or some rank has no GPU")
    return Finding("ok", "the ranks of a node read each other's GPU memory")


def _write(directory: str) -> Finding:
    mesh, x = _numbered()
    token = np.array(secrets.randbits(62))
    hs.broadcast(token, 0)
    path = os.path.join(directory, f"hpcshard-doctor-{int(token):x}.h5")
    hs.save(path, {"x": x})
    try:
        _check_columns(hs.load(path, mesh, [hs.Shard(1)])["x"])
    finally:
        if hs.get_rank() == 0:
            os.unlink(path)
    return Finding("ok", f"8 MiB saved and loaded in {os.path.abspath(directory)}")
