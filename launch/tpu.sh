#!/usr/bin/env bash
# Copies this checkout to every host of a TPU pod, installs it, and starts `lbm train` there in the background.
#
#   TPU=NAME ZONE=ZONE LBM_CACHE=gs://... launch/tpu.sh CONFIG --workdir gs://... [arguments of lbm train]
#
# RESTARTS and LBM_COMMAND are as for local.sh. HF_TOKEN and WANDB_API_KEY are passed on if set.
set -euo pipefail

: "${TPU:?Set it to the name of the pod.}" "${ZONE:?Set it to the zone of the pod.}"
: "${LBM_CACHE:?Set it to a folder in a bucket, where the hosts share indexes, statistics and text embeddings.}"
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
git ls-files -z --cached --others --exclude-standard |
  tar --null --ignore-failed-read -T - -czf "$scratch/lbm-jax.tar.gz"

# In a file that only its owner can read, since anyone on a machine can see a command's arguments.
(umask 077 && for name in HF_TOKEN WANDB_API_KEY; do
  if [[ -n ${!name:-} ]]; then printf 'export %s=%q\n' "$name" "${!name}"; fi
done > "$scratch/lbm-tokens")

on_hosts() { gcloud compute tpus tpu-vm "$@" --zone="$ZONE" --worker=all; }
on_hosts scp "$scratch/lbm-jax.tar.gz" "$TPU:lbm-jax.tar.gz"
# The hosts' own Python may be too old, so uv fetches one.
on_hosts ssh "$TPU" --command="mkdir -p lbm-jax && cd lbm-jax && tar -xzf ../lbm-jax.tar.gz &&
  python3 -m pip install --quiet --upgrade --target build/uv uv &&
  PATH=build/uv/bin:\$PATH uv venv --allow-existing --seed --python 3.12 .venv &&
  make setup EXTRA=tpu PYTHON=.venv/bin/python"
on_hosts scp "$scratch/lbm-tokens" "$TPU:lbm-tokens" # Only now, so that a failed installation leaves none behind.
words=$(printf '%q ' "LBM_CACHE=$LBM_CACHE" "RESTARTS=${RESTARTS:-3}" "LBM_COMMAND=${LBM_COMMAND:-train}" \
  LBM_PLATFORM=tpu launch/local.sh "$@" --coordinator auto)
on_hosts ssh "$TPU" --command=". ./lbm-tokens && rm lbm-tokens && cd lbm-jax && . .venv/bin/activate &&
  { nohup env $words &>> train.log < /dev/null & }"
echo "Sent. Look at lbm-jax/train.log on a host for mistakes; the run's metrics.jsonl shows the progress."
