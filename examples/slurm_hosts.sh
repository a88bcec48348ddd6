#!/bin/sh
#SBATCH --no-kill --exclusive --mem=0 --ntasks-per-node=1 --signal=B:TERM@300
# sbatch --nodes=17 --gpus-per-node=8 slurm_hosts.sh --hosts 16 --rendezvous /shared/job-7 train.py
# srun would turn a SIGTERM into SIGKILL, so the script passes it to the tasks itself.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait; exit 143' TERM
srun --cpu-bind=none --no-kill --kill-on-bad-exit=0 --wait=0 \
    muster run --restarts 100 --hang-timeout 600 --start-timeout 1800 "$@" &
wait $!
