"""Starting the job: the one place that knows what each layer needs, and in which order."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, cast

from .device.selection import Devices, current_devices, device_named
from .engine.settings import Settings
from .runtime.job import Job
from .runtime.process import children, environment
from .runtime.process.library import is_communicator, library_name, load_mpi
from .runtime.process.watchdog import watchdog
from .runtime.process.workers import protect_workers
from .runtime.shutdown import arrange_leaving

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def init(
    comm: Intracomm | None = None,
    *,
    device: str | None = None,
    cuda_aware: bool | None = None,
    background: bool | None = None,
) -> None:
    """Start hpcshard. Collective over ``comm``; the first call that needs MPI implies it.

    A start that fails leaves nothing behind, so it can be tried again with other settings.

    Args:
        comm: The ranks of the job, by default COMM_WORLD. All rank numbers refer to it.
        device: "cuda" or "cpu", the default for new tensors. By default HPCSHARD_DEVICE, or else
            "cuda" if a GPU is usable.
        cuda_aware: True hands GPU buffers to MPI as they are, False passes them through pinned host
            memory. By default HPCSHARD_CUDA_AWARE, or else whatever the MPI library supports.
        background: Whether tasks advance on a thread while the program does other things. By
            default, unless HPCSHARD_BACKGROUND=0. It needs an MPI with THREAD_MULTIPLE.

    >>> from mpi4py import MPI
    >>> hs.init(MPI.COMM_WORLD, device="cpu")
    >>> assert hs.get_rank() == MPI.COMM_WORLD.rank
    """
    if comm is not None and not is_communicator(comm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}")
    if background not in (None, False, True):
        raise TypeError(f"background must be True or False, not {background!r}")
    job = Job.current
    if job is None:
        _start(comm, device, cuda_aware, background)
        return
    if isinstance(job, children.Parent):
        return
    if comm is not None and job.ranks_of(comm) != list(range(job.size)):
        raise RuntimeError(
            "hpcshard is already running on another communicator; "
            "call init(comm) before any other hpcshard function"
        )
    devices = current_devices()
    if devices.gpu is not None and cuda_aware not in (None, devices.aware):
        raise RuntimeError(
            f"hpcshard is already running with cuda_aware={devices.aware}; "
            "call init before any other hpcshard function"
        )
    devices.default = device_named(device)
    if background:
        job.scheduler.background = job.threads
    elif background is not None:
        job.scheduler.stop_thread()


def _start(
    comm: Intracomm | None = None,
    device: str | None = None,
    cuda_aware: bool | None = None,
    background: bool | None = None,
) -> Job:
    if parent := children.parent():
        if parent.world_size > 1:
            return cast(Job, _stand_in(parent))
        children.forget_launcher()
    if background is None:
        background = environment.flag("HPCSHARD_BACKGROUND") is not False
    devices = Devices(device, cuda_aware)  # some MPIs need the GPU chosen before MPI_Init
    if comm is None:
        environment.check_torchrun()
    has_peers = environment.launched_processes() > 1
    timer = watchdog(environment.timeout(), environment.job_rank())
    with timer if has_peers else contextlib.nullcontext():
        mpi = load_mpi()
        environment.check_launcher(mpi.COMM_WORLD.size, library_name())
        job = Job(mpi, mpi.COMM_WORLD if comm is None else comm, bool(background))
    try:
        devices.agree(job)
        if devices.gpu is not None:
            job.scheduler.prepare_thread = devices.gpu.prepare_thread
        settings = Settings(job, devices.any_gpu)
    except (RuntimeError, ValueError):  # these steps raise on all ranks or on none
        job.stop(for_good=True)
        raise
    arrange_leaving(job)
    children.known = children.Parent(job.rank, job.size, job.local_rank, mpi.COMM_WORLD.size)
    protect_workers()
    Job.current, Devices.current, Settings.current = job, devices, settings
    return job


def _stand_in(parent: Any) -> Any:
    """Let a child make the calls that need only its parent's rank. The others raise."""
    Job.current, Devices.current, Settings.current = parent, Devices("cpu", None), parent
    return parent


Job.start = _start
