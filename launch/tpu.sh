#!/usr/bin/env bash
# Copies this checkout to every host of a TPU pod, installs it, and starts `lbm train` there in the background.
#
#   TPU=NAME ZONE=ZONE LBM_CACHE=gs://... launch/tpu.sh CONFIG --workdir gs://... [arguments of lbm train]
#
# PYTHON is the hosts' Python, 3.11 or newer (default python3.11). RESTARTS and LBM_COMMAND are as for local.sh.
set -euo pipefail

: "${TPU:?Set it to the name of the pod.}" "${ZONE:?Set it to the zone of the pod.}"
: "${LBM_CACHE:?Set it to a folder in a bucket, where the hosts share indexes, statistics and text embeddings.}"
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
git ls-files -z --cached --others --exclude-standard |
  tar --null --ignore-failed-read -T - -czf "$scratch/lbm-jax.tar.gz"

on_hosts() { gcloud compute tpus tpu-vm "$@" --zone="$ZONE" --worker=all; }
on_hosts scp "$scratch/lbm-jax.tar.gz" "$TPU:lbm-jax.tar.gz"
on_hosts ssh "$TPU" --command="mkdir -p lbm-jax && cd lbm-jax && tar -xzf ../lbm-jax.tar.gz &&
  make setup EXTRA=tpu PYTHON=$(printf %q "${PYTHON:-python3.11}")"
words=$(printf '%q ' "LBM_CACHE=$LBM_CACHE" "RESTARTS=${RESTARTS:-3}" "LBM_COMMAND=${LBM_COMMAND:-train}" \
  launch/local.sh "$@" --coordinator auto)
on_hosts ssh "$TPU" --command="cd lbm-jax && . .venv/bin/activate && { nohup env $words &>> train.log < /dev/null & }"
echo "Sent. Look at lbm-jax/train.log on a host for mistakes; the run's metrics.jsonl shows the progress."
