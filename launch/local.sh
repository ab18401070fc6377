#!/usr/bin/env bash
# Runs `lbm train` on this machine, and resumes it from its last checkpoint if it crashes.
#
#   launch/local.sh CONFIG --workdir DIR [any other arguments of lbm train]
#
# RESTARTS is how often to try again (default 3).
set -u

restarts=${RESTARTS:-3}
if [[ ! $restarts =~ ^[0-9]+$ ]]; then
  echo "local.sh: RESTARTS is '$restarts'. Set it to a whole number." >&2
  exit 2
fi
for ((attempt = 0; ; attempt++)); do
  lbm train "$@"
  status=$?
  # Trying again cures neither a user's mistake (2), nor a missing command (127), nor Ctrl-C (130).
  if [[ $status =~ ^(0|2|127|130)$ ]] || ((attempt == 10#$restarts)); then
    exit "$status"
  fi
  echo "local.sh: training ended with status $status. Restart $((attempt + 1)) of $restarts." >&2
done
