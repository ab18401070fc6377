#!/usr/bin/env bash
# Runs `lbm train` once in each task of a Slurm job. Near its time limit the job saves, and goes back into the queue.
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=12 launch/slurm.sh CONFIG --workdir DIR ...
#
# RESTARTS is how often to try again after a crash, within one allocation (default 3).
# LBM_COMMAND may be finetune, sweep, prepare or doctor, in place of train.
#SBATCH --job-name=lbm
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -u

: "${SLURM_JOB_ID:?Submit this script with sbatch.}" "${RESTARTS:=3}" "${SLURM_NTASKS:=$SLURM_JOB_NUM_NODES}"
if [[ ! $RESTARTS =~ ^[0-9]+$ ]]; then
  echo "slurm.sh: RESTARTS is '$RESTARTS'. Set it to a whole number." >&2
  exit 2
fi
host=127.0.0.1
port=$((20000 + SLURM_JOB_ID % 10000))
if ((SLURM_JOB_NUM_NODES > 1)); then
  host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
  # On the node itself, its name often stands for 127.0.1.1.
  export JAX_COORDINATOR_BIND_ADDRESS=${JAX_COORDINATOR_BIND_ADDRESS:-[::]:$port}
fi
if [[ -n ${SLURM_GPUS_ON_NODE:-} ]]; then export LBM_PLATFORM=${LBM_PLATFORM:-gpu}; fi # Never the CPU by accident.
# From Slurm 22.05 on, srun does not inherit it.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi

# Tasks that share a node take one GPU each, unless Slurm has dealt them out.
# shellcheck disable=SC2016 # Each task expands it.
task='if ((SLURM_NTASKS > SLURM_JOB_NUM_NODES)) && [[ -z $SLURM_GPUS_PER_TASK ]]; then
  export JAX_LOCAL_DEVICE_IDS=$SLURM_LOCALID
fi
exec lbm "${LBM_COMMAND:-train}" "$@" --processes "$SLURM_NTASKS" --process "$SLURM_PROCID"'

# The warning above reaches only the tasks. This script gets SIGTERM when Slurm itself ends or requeues the job.
trap 'exit 143' TERM
for ((attempt = 0; ; attempt++)); do
  srun --wait=30 --kill-on-bad-exit=0 bash -c "$task" lbm "$@" --coordinator "$host:$port"
  status=$?
  if ((status == 143)); then exec scontrol requeue "$SLURM_JOB_ID"; fi
  if [[ $status =~ ^(0|2|127|130)$ ]] || ((attempt == 10#$RESTARTS)); then exit "$status"; fi
  echo "slurm.sh: training ended with status $status. Restart $((attempt + 1)) of $RESTARTS." >&2
done
