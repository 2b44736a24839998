#!/usr/bin/env bash
# sbatch train.sbatch config.yaml [KEY=VALUE...]
#
# Ten minutes before the time limit, Slurm signals the tasks. They save and exit, and the job is
# requeued to resume from there. After a pre-emption or a node's failure, Slurm requeues it itself.
#SBATCH --job-name=samestep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"

# One task per GPU. When one fails, the others get 300 s to save before they are killed. That timer starts at any
# task's exit, so after a pause or at the end all tasks stay until rank 0 has run its hooks.
srun --kill-on-bad-exit=0 --wait=300 samestep train "$@"
status=$?

if [ "$status" -eq 138 ]; then # saved on SIGUSR1
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
