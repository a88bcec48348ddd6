#!/bin/sh
#SBATCH --no-kill --exclusive --mem=0 --ntasks-per-node=1 --signal=B:TERM@300
# sbatch --nodes=16 --gpus-per-node=8 slurm.sh python train.py /dev/shm/run gs://bucket/run
# srun would turn a SIGTERM into SIGKILL, so the script passes it to the tasks itself.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait; exit 143' TERM
for attempt in 1 2 3 4; do
    srun --cpu-bind=none --kill-on-bad-exit=0 --wait=5 "$@" &
    wait $! && exit
done
exit 1
