#!/bin/bash
# On CPUs: save on all tasks, and restore on one fewer.
# Activate your environment, then, from the project's root:  sbatch jobs/cpu.sbatch
#SBATCH --job-name=hpcshard
#SBATCH --ntasks=4
#SBATCH --time=00:10:00
set -euo pipefail
export SLURM_KILL_BAD_EXIT=1  # a killed task ends the step

# The MPICH wheel needs pmi2. A site's own MPI suits the site's default.
if python -c 'from importlib.metadata import version; version("mpich")' 2>/dev/null; then
    export SLURM_MPI_TYPE="${SLURM_MPI_TYPE:-pmi2}"
fi
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then  # in SLURM 22.05 to 23.02, srun does not inherit it
    export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
fi
export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"
export HPCSHARD_TIMEOUT=300  # a stuck call ends the job, instead of using up its time

srun python -m hpcshard doctor
srun python jobs/roundtrip.py save "out/roundtrip-$SLURM_JOB_ID.h5"
srun --ntasks=$((SLURM_NTASKS - 1)) python jobs/roundtrip.py restore "out/roundtrip-$SLURM_JOB_ID.h5"
