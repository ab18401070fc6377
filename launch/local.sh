#!/usr/bin/env bash
# Runs `lbm train` on this machine, and resumes it from its last checkpoint if it crashes.
#
#   [PROCESSES=8] launch/local.sh CONFIG --workdir DIR [any other arguments of lbm train]
#
# LBM_COMMAND  finetune, sweep, prepare or doctor, in place of train
# RESTARTS     how often to try again (default 3). An hour without a crash starts the count anew
# PROCESSES    on this machine (default 1). If there are several, each takes one GPU
# LBM_PLATFORM the job ends unless JAX uses this (default gpu, if the machine has one). Set it to cpu to allow that
# COORDINATOR  for several machines: HOST:PORT of the first. Set HOSTS to their count, and HOST_NUMBER from 0
set -u

: "${LBM_COMMAND:=train}" "${RESTARTS:=3}" "${PROCESSES:=1}" "${HOSTS:=1}" "${HOST_NUMBER:=0}"
for name in RESTARTS PROCESSES HOSTS HOST_NUMBER; do
  if [[ ! ${!name} =~ ^[0-9]+$ ]]; then
    echo "local.sh: $name is '${!name}'. Set it to a whole number." >&2
    exit 2
  fi
  declare "$name=$((10#${!name}))"
done
if ((PROCESSES * HOSTS == 0)) || [[ $HOSTS -gt 1 && -z ${COORDINATOR:-} ]]; then
  echo "local.sh: PROCESSES and HOSTS must be at least 1, and several HOSTS need COORDINATOR=HOST:PORT." >&2
  exit 2
fi

if nvidia-smi -L &> /dev/null; then export LBM_PLATFORM=${LBM_PLATFORM:-gpu}; fi

start() {
  trap - INT # Bash would have a background process ignore Ctrl-C.
  if ((PROCESSES > 1)); then export JAX_LOCAL_DEVICE_IDS=$place; fi
  if ((PROCESSES * HOSTS == 1)); then exec lbm "$LBM_COMMAND" "$@"; fi
  exec lbm "$LBM_COMMAND" "$@" --coordinator "$address" --processes $((PROCESSES * HOSTS)) \
    --process $((HOST_NUMBER * PROCESSES + place))
}
signal() { jobs -pr | xargs -r kill "-$1" 2> /dev/null; }

stopped=0
trap 'stopped=143; signal TERM' TERM
trap 'stopped=130' INT
for ((attempt = 0; ; attempt++)); do
  began=$SECONDS
  address=${COORDINATOR:-127.0.0.1:$((20000 + RANDOM % 10000))}
  for ((place = 0; place < PROCESSES; place++)); do start "$@" & done
  wait -n
  status=$?
  if ((status != 0 && status != 143 && !stopped)); then # The others would wait minutes for the dead one.
    for _ in {1..50}; do if [[ -n $(jobs -pr) ]]; then sleep 0.1; fi; done
    signal KILL
  fi
  until wait; do :; done
  if ((stopped)); then exit "$stopped"; fi
  if ((SECONDS - began > 3600)); then attempt=0; fi
  # Trying again cures neither a user's mistake (2) nor a missing command (127). 130 and 143 were asked to stop.
  if [[ $status =~ ^(0|2|127|130|143)$ ]] || ((attempt == RESTARTS)); then exit "$status"; fi
  echo "local.sh: training ended with status $status. Restart $((attempt + 1)) of $RESTARTS." >&2
done
