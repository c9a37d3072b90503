#!/bin/bash
# A job that saves when it is warned, requeues itself, and resumes, on any number of tasks.
# Activate your environment, then, from the project's root:
#     sbatch jobs/preemptible.sbatch out/waves --steps 100000
#     PROGRAM=jobs/fsdp.py HPCSHARD_TIMEOUT=0 sbatch jobs/preemptible.sbatch out/fsdp --steps 100000
#SBATCH --job-name=hpcshard-waves
#SBATCH --ntasks=4
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# Preemption and scancel send SIGTERM to this shell too. It has to outlive the ranks, which save.
trap : TERM USR1

# The MPICH wheel needs pmi2. A site's own MPI suits the site's default.
if python -c 'from importlib.metadata import version; version("mpich")' 2>/dev/null; then
    export SLURM_MPI_TYPE="${SLURM_MPI_TYPE:-pmi2}"
fi
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then  # in SLURM 22.05 to 23.02, srun does not inherit it
    export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
fi
export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"
export HPCSHARD_TIMEOUT="${HPCSHARD_TIMEOUT:-300}"
program="${PROGRAM:-jobs/simulation.py}"

job=$SLURM_JOB_ID
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then  # the last element's plain id names the whole array
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    set -- "$1/$SLURM_ARRAY_TASK_ID" "${@:2}"  # a directory serves one job
fi
ask() { squeue --noheader --jobs "$job" --Format "$1" | tr -d ' '; }

# SLURM_NTASKS keeps its first value, even if the job has been given another size since.
# --wait ends the step if a rank is killed. --kill-on-bad-exit would also act on status 75.
srun --ntasks="$(ask NumTasks)" --kill-on-bad-exit=0 --wait=5 python "$program" "$@"
status=$?

# 75: it has stopped early, and saved. 138: SIGUSR1 came before the program listened for it.
if [ "$status" -eq 75 ] || [ "$status" -eq 138 ]; then
    # scancel sends the same signal as preemption, but its job no longer counts as running.
    if [ "$(ask State)" = RUNNING ] || [ "$(ask Reason)" = TimeLimit ]; then
        exec scontrol requeue "$job"
    fi
fi
exit "$status"
