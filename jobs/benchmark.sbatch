#!/bin/bash
# The benchmarks on a cluster. They write their files in the working directory.
# Activate your environment, then, from the project's root:
#     sbatch --nodes=4 --ntasks-per-node=32 jobs/benchmark.sbatch [SUITE ...]
#SBATCH --job-name=hpcshard-bench
#SBATCH --exclusive
#SBATCH --time=01:00:00
set -euo pipefail
export SLURM_KILL_BAD_EXIT=1  # a killed task ends the step

# The MPICH wheel needs pmi2. A site's own MPI suits the site's default.
if python -c 'from importlib.metadata import version; version("mpich")' 2>/dev/null; then
    export SLURM_MPI_TYPE="${SLURM_MPI_TYPE:-pmi2}"
fi
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then  # in SLURM 22.05 to 23.02, srun does not inherit it
    export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
fi
export OMP_NUM_THREADS=1
export HPCSHARD_TIMEOUT=600

# The default is set here, since "#SBATCH --ntasks" would win over --ntasks-per-node.
tasks=()
if [ -z "${SLURM_NTASKS:-}${SLURM_NTASKS_PER_NODE:-}" ]; then
    tasks=(--ntasks=$((2 * SLURM_JOB_NUM_NODES)))
fi
srun "${tasks[@]}" python -m benchmarks --json "out/bench-$SLURM_JOB_ID.json" "$@"
