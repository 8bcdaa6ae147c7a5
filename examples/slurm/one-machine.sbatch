#!/bin/bash
#SBATCH --job-name=one
#SBATCH --ntasks=2
#SBATCH --cpus-per-task 2    # for the data loaders
#SBATCH --gpus-per-task=1
#SBATCH --mem=4G
#SBATCH -t 10
#SBATCH --output=%x-%j.out
#SBATCH --error=%x-%j.err
#SBATCH --mail-type=END

echo "$SLURM_JOB_NAME has $SLURM_CPUS_ON_NODE CPUs, $SLURM_GPUS_ON_NODE GPUs and $SLURM_MEM_PER_NODE MB"
srun --label bash -c 'echo "task $SLURM_PROCID of $SLURM_NTASKS sees GPU $CUDA_VISIBLE_DEVICES"' | sort
echo "this goes to the other file" >&2
