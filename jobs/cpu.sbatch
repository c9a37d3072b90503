#!/bin/bash
# On CPUs: save on all tasks, and restore on one fewer.
# Activate your environment, then, from the project's root:  sbatch jobs/cpu.sbatch
#SBATCH --job-name=hpcshard
#SBATCH --ntasks=4
#SBATCH --time=00:10:00
set -euo pipefail
export SLURM_KILL_BAD_EXIT=1  # a killed task ends the step

export SLURM_MPI_TYPE="${SLURM_MPI_TYPE:-pmi2}"  # pmi2 suits MPICH, pmix Open MPI
export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"
export HPCSHARD_TIMEOUT=300  # a stuck call ends the job, instead of using up its time

srun python -m hpcshard doctor
srun python jobs/roundtrip.py save "out/roundtrip-$SLURM_JOB_ID.h5"
srun --ntasks=$((SLURM_NTASKS - 1)) python jobs/roundtrip.py restore "out/roundtrip-$SLURM_JOB_ID.h5"
