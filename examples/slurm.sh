#!/bin/sh
#SBATCH --no-kill
# sbatch --nodes=16 slurm.sh python train.py /dev/shm/run gs://bucket/run
for attempt in 1 2 3 4; do
    srun --kill-on-bad-exit=0 --wait=5 "$@" && exit
done
exit 1
