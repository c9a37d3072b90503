#!/bin/bash
# A job that saves when it is warned, requeues itself, and resumes, on any number of tasks.
# Activate your environment, then, from the project's root:
#     sbatch jobs/preemptible.sbatch out/waves --steps 100000
#SBATCH --job-name=hpcshard-waves
#SBATCH --ntasks=4
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

export SLURM_MPI_TYPE="${SLURM_MPI_TYPE:-pmi2}"  # pmi2 suits MPICH, pmix Open MPI
export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"
export HPCSHARD_TIMEOUT=300

# Preemption sends SIGTERM to this shell too. It has to outlive the ranks, which are saving.
trap : TERM USR1

# SLURM_NTASKS keeps its first value, even if the job has been given another size since.
tasks=$(squeue --noheader --jobs "$SLURM_JOB_ID" --Format NumTasks | tr -d ' ')
srun --ntasks="$tasks" python jobs/simulation.py "$@"
status=$?
if [ "$status" -eq 75 ]; then  # stopped early, and saved
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
