#!/bin/bash
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun trainhooks run -p journal --checkpoints "runs/$SLURM_JOB_ID" -- python "$@"
status=$?
if [ "$status" = 75 ]; then  # it stopped in good order, and has more to do
    scontrol requeue "$SLURM_JOB_ID"
else
    exit "$status"
fi
