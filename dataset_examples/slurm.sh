#!/bin/bash
# sbatch slurm.sh, from a folder that every node mounts. Submit it again, with any array size, to finish the job.
#SBATCH --job-name=img2shards
#SBATCH --array=0-31
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G
#SBATCH --time=24:00:00
#SBATCH --requeue

# The array must count from 0, with no gaps. One worker starts for each of the task's CPUs.
exec img2shards laion400m-list --url_col url --caption_col caption --output_folder laion400m \
  --rank "$SLURM_ARRAY_TASK_ID" --world_size "$SLURM_ARRAY_TASK_COUNT"
