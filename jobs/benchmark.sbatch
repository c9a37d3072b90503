#!/bin/bash
# The benchmarks on a cluster. They write their files in the working directory.
# Activate your environment, then, from the project's root:
#     sbatch --nodes=4 --ntasks-per-node=32 jobs/benchmark.sbatch [SUITE ...]
#SBATCH --job-name=hpcshard-bench
#SBATCH --ntasks=2
#SBATCH --exclusive
#SBATCH --time=01:00:00
set -euo pipefail
export SLURM_KILL_BAD_EXIT=1  # a killed task ends the step

export SLURM_MPI_TYPE="${SLURM_MPI_TYPE:-pmi2}"  # pmi2 suits MPICH, pmix Open MPI
export OMP_NUM_THREADS=1
export HPCSHARD_TIMEOUT=600

srun python -m benchmarks --json "out/bench-$SLURM_JOB_ID.json" "$@"
