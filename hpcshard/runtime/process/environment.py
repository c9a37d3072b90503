"""What the environment says: hpcshard's own settings, and the launcher's account of the job."""

import os

_LOCAL_RANK = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",  # last: an mpiexec inside a SLURM job inherits the batch script's value
)

# SLURM_NTASKS is absent on purpose: a plain python in a batch script has it too.
_JOB_SIZE = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpiexec",
    "PMI_SIZE": "MPICH's mpiexec or srun --mpi=pmi2",
    "SLURM_STEP_NUM_TASKS": "srun",
}


def flag(name: str) -> bool | None:
    """Read a yes-or-no variable; None if it is unset or empty."""
    text = os.environ.get(name, "").strip().lower()
    if not text:
        return None
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("0", "false", "no", "off"):
        return False
    raise ValueError(f"{name} must be 1 or 0, but it is {os.environ[name]!r}")


def timeout() -> float | None:
    """Read HPCSHARD_TIMEOUT; None means that calls wait for ever."""
    text = os.environ.get("HPCSHARD_TIMEOUT", "").strip() or "0"
    try:
        seconds = float(text)
    except ValueError:
        seconds = -1
    if not seconds >= 0:
        raise ValueError(f"HPCSHARD_TIMEOUT must be a number of seconds, but it is {text!r}")
    return seconds or None


def local_rank() -> int | None:
    """Return the node-local rank that the launcher announced, which is known before MPI starts."""
    return next((int(os.environ[name]) for name in _LOCAL_RANK if _is_count(name)), None)


def job_rank() -> int:
    """Return the rank that the launcher announced, or 0."""
    names = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"
    return next((int(os.environ[name]) for name in names if _is_count(name)), 0)


def slurm_job() -> str | None:
    """Name this job for squeue. The plain id of an array's last element names the whole array."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def launcher() -> tuple[str, str, int] | None:
    """Return the launcher's name, the variable that shows it, and its number of processes."""
    for variable, name in _JOB_SIZE.items():
        if _is_count(variable) and not (name == "srun" and _typed_into_srun_shell()):
            return name, variable, int(os.environ[variable])
    return None


def launched_processes() -> int:
    """Return the number of processes that the launcher announced; 1 without a launcher."""
    found = launcher()
    return 1 if found is None else found[2]


def check_torchrun() -> None:
    """Refuse processes that torchrun has started: to MPI, each would be a job of its own."""
    if "TORCHELASTIC_RUN_ID" in os.environ and _is_count("WORLD_SIZE"):
        size = int(os.environ["WORLD_SIZE"])
        if size > launched_processes():
            raise RuntimeError(
                f"torchrun started {size} processes (WORLD_SIZE={size}), but it does not start "
                f"MPI, so they would be separate jobs. Use 'mpiexec -n {size} python' or "
                f"'srun -n {size} python', set MASTER_ADDR and MASTER_PORT, and call "
                "torch.distributed.init_process_group(rank=hpcshard.get_rank(), "
                "world_size=hpcshard.get_world_size()). If separate jobs are what you want, "
                "call hpcshard.init(MPI.COMM_SELF) first"
            )


def check_launcher(world_size: int, library: str) -> None:
    """Refuse a launch that made N jobs of one rank instead of one job of N."""
    found = launcher()
    if found is not None and world_size == 1 and found[2] > 1:
        name, variable, size = found
        raise RuntimeError(
            f"{name} started {size} processes ({variable}={size}), but the MPI library, "
            f"{library}, sees a job of 1 rank: launcher and library do not belong together. "
            "Use the mpiexec that came with this library; with srun, pass --mpi=pmix for "
            "Open MPI or --mpi=pmi2 for MPICH"
        )


def _typed_into_srun_shell() -> bool:
    """Tell a command in the shell of ``srun --pty``, which runs once, from a task of srun's."""
    has_terminal = "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_PROCID") == "0"
    return has_terminal and os.environ.get("SLURM_TASK_PID") != str(os.getpid())


def _is_count(variable: str) -> bool:
    return os.environ.get(variable, "").isdecimal()
