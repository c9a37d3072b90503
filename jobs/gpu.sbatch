#!/bin/bash
# On GPUs, with one task for each card.
# Activate your environment, then, from the project's root:  sbatch jobs/gpu.sbatch
#SBATCH --job-name=hpcshard-gpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=00:30:00
set -euo pipefail
export SLURM_KILL_BAD_EXIT=1  # a killed task ends the step

# The MPICH wheel needs pmi2. A site's own MPI suits the site's default.
if python -c 'from importlib.metadata import version; version("mpich")' 2>/dev/null; then
    export SLURM_MPI_TYPE="${SLURM_MPI_TYPE:-pmi2}"
fi
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then  # in SLURM 22.05 to 23.02, srun does not inherit it
    export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
fi
export HPCSHARD_DEVICE=cuda            # an error, rather than the CPU, if a task has no GPU
export HPCSHARD_TIMEOUT=300
# export MPICH_GPU_SUPPORT_ENABLED=1   # Cray MPICH
# export MVP_ENABLE_GPU=1              # MVAPICH

# Each task sees all cards of its node, and hpcshard takes the one of its node-local rank.
srun python -m hpcshard doctor
srun python jobs/simulation.py "out/waves-$SLURM_JOB_ID" --shape 512 512 512 --steps 200
