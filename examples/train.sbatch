#!/bin/bash
# Trains on two nodes with a task for each GPU, and goes on past the time limit:
#
#     sbatch examples/train.sbatch train.py --lr 3e-4
#
# Options in front of the file replace those below, as in `sbatch --nodes=8 examples/train.sbatch ...`.
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
# Five minutes before the limit, a script that calls harness.resume saves and exits with 75.
# Any other script ends there, unless it handles SIGUSR1 itself.
#SBATCH --signal=USR1@300
#SBATCH --requeue
# A requeued job would otherwise overwrite its earlier output.
#SBATCH --open-mode=append

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m harness --grace 240 --max-restarts 2 "$@"
code=$?

if [ "$code" = 75 ]; then
    # One task of an array has the array's own number, which by itself would requeue all of them.
    job=$SLURM_JOB_ID
    [ "$job" = "$SLURM_ARRAY_JOB_ID" ] && job=${job}_$SLURM_ARRAY_TASK_ID
    scontrol requeue "$job"
fi
exit "$code"
