#!/usr/bin/env bash
# Starts `lbm train` as a managed SkyPilot job on spot machines, which resumes after each preemption.
#
#   LBM_CACHE=s3://... launch/skypilot.sh CONFIG --workdir s3://... [arguments of lbm train]
#
# skypilot.yaml chooses the machines. RESTARTS, LBM_COMMAND, and the keys of S3, the hub and W&B are passed on if set.
set -euo pipefail

: "${LBM_CACHE:?Set it to a folder in a bucket, where the hosts share indexes, statistics and text embeddings.}"
: "${1:?Give a config, and the other arguments of lbm train.}"
cd "$(dirname "$0")/.."
# Encoded, so that no shell on the way reads them as code.
arguments=$(printf '%s\0' "$@" | base64 | tr -d '\n')
export SKYPILOT_DISABLE_USAGE_COLLECTION=${SKYPILOT_DISABLE_USAGE_COLLECTION:-1}
passed=()
for name in RESTARTS LBM_COMMAND AWS_REGION AWS_ENDPOINT_URL; do
  if [[ -n ${!name:-} ]]; then passed+=(--env "$name"); fi
done
for name in AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN HF_TOKEN WANDB_API_KEY; do
  if [[ -n ${!name:-} ]]; then passed+=(--secret "$name"); fi
done
exec sky jobs launch launch/skypilot.yaml "${passed[@]}" --env "LBM_CACHE=$LBM_CACHE" --env "LBM_ARGUMENTS=$arguments"
