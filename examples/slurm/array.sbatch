#!/bin/bash
#SBATCH -J sweep
#SBATCH --array=1-9:2%4
#SBATCH --gres=gpu:1
#SBATCH --time=0-01
#SBATCH -o sweep-%A_%2a.out

echo "seed $SLURM_ARRAY_TASK_ID, one of $SLURM_ARRAY_TASK_COUNT" \
    "from $SLURM_ARRAY_TASK_MIN to $SLURM_ARRAY_TASK_MAX in steps of $SLURM_ARRAY_TASK_STEP"
