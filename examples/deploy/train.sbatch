#!/bin/bash
# sbatch train.sbatch train.py ARGUMENT...
#
# Tested on a one-node Slurm cluster with two CPU tasks, requeued in mid-run by `scontrol requeue`.
# Not tested: several nodes, GPUs, and the requeue before the time limit.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# A requeue, ours before the time limit or Slurm's on preemption, sends SIGTERM to every task. They
# save within Slurm's KillWait (30 s by default), and the next start resumes.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
trap : TERM
srun python "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
