# Start it with skypilot.sh. For a TPU pod, name it as the accelerator of one node, and set EXTRA to tpu.
name: lbm
num_nodes: 2
resources:
  accelerators: H100:8
  use_spot: true
  disk_size: 512
  disk_tier: best
  network_tier: best # Such as AWS's EFA. The default network would bound every step.
  job_recovery: {recover_on_exit_codes: [143]} # A job that was warned may exit before its machines are gone.
workdir: .
envs:
  EXTRA: cuda # Or cuda12, for a driver older than 580.
  RESTARTS: "3"
  LBM_CACHE: null
  LBM_ARGUMENTS: null

setup: |
  set -e
  uv venv --allow-existing --seed --python 3.12 .venv
  make setup EXTRA="$EXTRA" PYTHON=.venv/bin/python

run: |
  source .venv/bin/activate
  mapfile -d '' arguments < <(base64 -d <<< "$LBM_ARGUMENTS")
  if [[ $EXTRA == tpu ]]; then LBM_PLATFORM=tpu exec bash launch/local.sh "${arguments[@]}" --coordinator auto; fi
  export LBM_PLATFORM=gpu HOSTS=$SKYPILOT_NUM_NODES HOST_NUMBER=$SKYPILOT_NODE_RANK PROCESSES=$SKYPILOT_NUM_GPUS_PER_NODE
  COORDINATOR=$(head -n 1 <<< "$SKYPILOT_NODE_IPS"):8476 exec bash launch/local.sh "${arguments[@]}"
